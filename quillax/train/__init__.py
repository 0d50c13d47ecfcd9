"""Training. step.py, objectives.py and optimizer.py are the maths, and loop.py runs them."""
