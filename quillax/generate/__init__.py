"""Text generation. sampling.py chooses each token, and engine.py batches the requests."""
