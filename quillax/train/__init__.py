"""Training. step.py is the maths, and loop.py everything that happens around it."""
