"""The code that differs by platform. Each fast kernel has a plain reference beside it."""

from quillax.model.kernels.attention import Mask, TokenLayout
from quillax.model.kernels.choice import Kernels
from quillax.model.kernels.runtime import JIT_CACHE_SIZE

__all__ = ["JIT_CACHE_SIZE", "Kernels", "Mask", "TokenLayout"]
