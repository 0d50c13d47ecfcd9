"""From files to batches: `reading`, then `storage`, then `batching`. `corpus.py` joins them.

Nothing here imports JAX.
"""
