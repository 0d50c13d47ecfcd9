"""Quillax: pretrain GPT-style language models in JAX, and generate text from them.

Names are imported on first use, so that `import quillax` does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quillax.config import (
        ClusterConfig,
        Config,
        DataConfig,
        MeshConfig,
        ModelConfig,
        OptimizerConfig,
        TrainConfig,
    )
    from quillax.data.storage.preparation import prepare
    from quillax.data.tokenizer_training import train_tokenizer
    from quillax.errors import DivergedError, InputError, QuillaxError, Stopped
    from quillax.generate.options import Completion
    from quillax.interop.export import export
    from quillax.language_model import LanguageModel, load
    from quillax.report.page import write_report
    from quillax.saved.run_folder import TrainResult
    from quillax.scaling.comparison import compare
    from quillax.scaling.fitting import fit
    from quillax.scaling.sweep import Sweep
    from quillax.tokenizers.tokenizer import Tokenizer
    from quillax.tokenizers.vocabularies import load_tokenizer
    from quillax.train.callbacks import Callback
    from quillax.train.origin import finetuning, inherited
    from quillax.train.trainer import Trainer

__version__ = "0.1.0.dev0"

_NAMES = {
    "config": "ClusterConfig Config DataConfig MeshConfig ModelConfig OptimizerConfig TrainConfig",
    "data.storage.preparation": "prepare",
    "tokenizers.tokenizer": "Tokenizer",
    "tokenizers.vocabularies": "load_tokenizer",
    "data.tokenizer_training": "train_tokenizer",
    "errors": "DivergedError InputError QuillaxError Stopped",
    "generate.options": "Completion",
    "interop.export": "export",
    "language_model": "LanguageModel load",
    "report.page": "write_report",
    "scaling.comparison": "compare",
    "scaling.fitting": "fit",
    "scaling.sweep": "Sweep",
    "saved.run_folder": "TrainResult",
    "train.callbacks": "Callback",
    "train.origin": "finetuning inherited",
    "train.trainer": "Trainer",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'quillax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"quillax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*_MODULES, "__version__"]
