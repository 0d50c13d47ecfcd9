"""From text to batches: sources > documents > tokenizer > store > corpus > batches.

Nothing here imports JAX.
"""
