"""Exporting a model: what can be, and writing it whole or not at all."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from quillax.common.files import PathLike, as_path, is_local, reading, writing
from quillax.config import ModelConfig
from quillax.errors import InputError
from quillax.interop import to_gguf, to_hugging_face
from quillax.interop.families import family_of
from quillax.interop.options import ExportOptions
from quillax.interop.stored import open_unchecked
from quillax.model.kernels.runtime import enable_compile_cache
from quillax.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class Exported:
    path: str
    format: str
    architecture: str


def architecture(format: str, config: ModelConfig, tokenizer: Tokenizer | None = None) -> str:
    """What the model is called in a format. If it cannot be exported, this says why."""
    if format == "hf":
        return family_of(to_hugging_face.written_config(config, tokenizer)).model_type
    if tokenizer:
        to_gguf.pre_tokenizer_name(tokenizer)
    return to_gguf.architecture(config)


def export(
    model: PathLike,
    out: PathLike,
    format: str = ExportOptions.format,
    precision: str = ExportOptions.precision,
    *,
    dry_run: bool = False,
) -> Exported:
    """Write `model` as a Hugging Face folder or a GGUF file. Nothing is overwritten."""
    options = ExportOptions.from_keys({"format": format, "precision": precision})
    if not is_local(as_path(out)):
        raise InputError("Export to a local disk, and then copy the result to the bucket.")
    target = Path(as_path(out).path).resolve()
    with reading(target):
        if format == "gguf" and target.is_dir():
            target /= "model.gguf"
        if target.exists() and (not target.is_dir() or format == "gguf" or any(target.iterdir())):
            raise InputError(f"{target} already exists. Delete it, or name another place.")
    enable_compile_cache()
    stored = open_unchecked(model)  # No family has a plug-in, so `architecture` refuses those.
    result = Exported(
        str(target), format, architecture(format, stored.config.model, stored.tokenizer)
    )
    if dry_run:
        return result
    is_folder = target.is_dir()  # It may be a mount point, or someone's working folder.
    beside = target if is_folder else target.parent
    with writing(target):
        beside.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", beside) as scratch:
            partial = Path(scratch, "model")
            if options.format == "gguf":
                to_gguf.write(stored, partial, options.precision)
            else:
                assert options.precision != "int8"
                to_hugging_face.write(stored, partial, options.precision)
            for made in list(partial.iterdir()) if is_folder else [partial]:
                made.rename(target / made.name if is_folder else target)
    return result
