"""The only code that names a platform. Each fast kernel has a plain reference beside it."""

from quillax.model.kernels.attention import Mask, TokenLayout
from quillax.model.kernels.choice import Kernels
from quillax.model.kernels.runtime import PROGRAMS_KEPT

__all__ = ["PROGRAMS_KEPT", "Kernels", "Mask", "TokenLayout"]
