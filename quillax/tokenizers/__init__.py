"""Tokenizers, our own and Hugging Face's. Nothing here imports JAX."""
