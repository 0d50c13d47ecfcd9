"""Token mixers, one to a file. `MIXERS` in config/layers.py names them for model.pattern."""

from quillax.model.mixers.base import Context, Mixer, State

__all__ = ["Context", "Mixer", "State"]
