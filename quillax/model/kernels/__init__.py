"""The only code that names a platform. Each fast kernel has a plain reference beside it."""

from quillax.model.kernels.attention import Mask
from quillax.model.kernels.choice import Kernels
from quillax.model.kernels.hardware import set_up

__all__ = ["Kernels", "Mask", "set_up"]
