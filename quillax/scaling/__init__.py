"""Scaling experiments: cells.py plans runs, sweep.py trains them, and the rest reads them."""
