"""The model. Read transformer.py, then stack.py, block.py and mixers/attention.py."""

from quillax.model.auxiliary import Aux
from quillax.model.cache import Cache
from quillax.model.kernels import Kernels
from quillax.model.stacked import Params
from quillax.model.transformer import Transformer
from quillax.model.weights import flops_per_token, initial_params, parameter_count

__all__ = [
    "Aux",
    "Cache",
    "Kernels",
    "Params",
    "Transformer",
    "flops_per_token",
    "initial_params",
    "parameter_count",
]
