"""transformers' generation_config.json: the defaults that it sets, and writing it back."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from quillax.common.hub import CONFIG_FILE, GENERATION_FILE, ModelFiles
from quillax.errors import InputError
from quillax.generate.options import Sampling
from quillax.interop.exported_tokenizer import token_names
from quillax.interop.families import Json
from quillax.tokenizers.imported_tokenizer import hub_metadata
from quillax.tokenizers.tokenizer import Tokenizer

_TOKEN_IDS = ("bos_token_id", "pad_token_id")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")

# Each key that changes the text and is not implemented, with the value that turns it off.
_UNIMPLEMENTED: Json = {
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "token_healing": False,
    "watermarking_config": None,
}
_WITHOUT_BEAMS: Json = {"num_beams": 1}
_WITH_BEAMS: Json = {"early_stopping": False, "num_beam_groups": 1, "renormalize_logits": False}
_WHEN_SAMPLING: Json = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


class _Implemented(msgspec.Struct):
    """With transformers' defaults."""

    do_sample: bool | None = False
    temperature: float | None = 1.0
    top_k: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = 50
    top_p: float | None = 1.0
    min_p: float | None = None
    repetition_penalty: float | None = 1.0
    length_penalty: float | None = 1.0
    max_new_tokens: int | None = None
    stop_strings: str | list[str] | None = None
    suppress_tokens: list[int] | None = None
    bad_words_ids: list[list[int]] | None = None
    bos_token_id: int | None = None
    pad_token_id: int | None = None


def imported_generation(files: ModelFiles) -> Json:
    """The model's generation settings. Older models have them in config.json."""
    model = files.json(CONFIG_FILE)
    if files.find(source := GENERATION_FILE):
        ids = {key: model[key] for key in _TOKEN_IDS if isinstance(model.get(key), int)}
        given = ids | files.json(source)
    else:
        # There, transformers used to write every default too.
        defaults = msgspec.structs.asdict(_Implemented())
        defaults |= _UNIMPLEMENTED | _WITHOUT_BEAMS | _WITH_BEAMS | _WHEN_SAMPLING
        source = CONFIG_FILE
        given = {
            key: model[key] for key in defaults if model.get(key) != defaults[key] and key in model
        }
    with files.parsing(source):
        msgspec.convert(given, _Implemented)
    about_the_file = ("transformers_version", "_from_model_config")
    return {
        key: value
        for key, value in given.items()
        if value is not None and key not in about_the_file
    }


def exported_generation(tokenizer: Tokenizer) -> Json:
    names, stops = token_names(tokenizer), tokenizer.stop_ids
    ids = {key: tokenizer.special.get(names.get(key.removesuffix("_id"), "")) for key in _TOKEN_IDS}
    ends = {"eos_token_id": stops if len(stops) > 1 else stops[0]}
    return ids | hub_metadata(tokenizer).generation | ends


def sampling_defaults(generation: Json) -> Json:
    """The options of `Sampling` that these settings give a value."""
    keys = {key: key for key in (*_SAMPLING, "repetition_penalty", "length_penalty")}
    keys |= {"max_tokens": "max_new_tokens", "stop": "stop_strings"}
    defaults = {ours: generation[theirs] for ours, theirs in keys.items() if theirs in generation}
    if generation.get("do_sample"):
        defaults.setdefault("top_k", _Implemented().top_k)
    elif "do_sample" in generation:
        defaults["temperature"] = 0.0
    if defaults.get("top_k") == -1:  # vLLM's way to turn it off.
        defaults["top_k"] = 0
    return defaults


def sampling_for(tokenizer: Tokenizer, options: Mapping[str, Any]) -> Sampling:
    """The options, over the defaults that came with the model. What cannot be done is refused."""
    asked = Sampling.from_keys(options)
    generation = hub_metadata(tokenizer).generation
    if options.keys() & {*_SAMPLING, "seed"} or asked.n > 1:  # These ask for a sample.
        generation = {k: v for k, v in generation.items() if (k, v) != ("do_sample", False)}
    unused = _SAMPLING if asked.beams else ("length_penalty",)
    defaults = {k: v for k, v in sampling_defaults(generation).items() if k not in unused}
    try:
        sampling = Sampling.from_keys(defaults | dict(options))
        _check_implemented(generation, sampling, tokenizer.stop_ids)
    except InputError as error:
        raise InputError(
            f"In the model's generation settings, {error}\nTo generate without them, give "
            "--no-generation-config, or generation_config=False to quillax.load."
        ) from None
    return sampling


def _check_implemented(generation: Json, sampling: Sampling, stop_ids: tuple[int, ...]) -> None:
    off = _UNIMPLEMENTED | (_WITH_BEAMS if sampling.beams else _WITHOUT_BEAMS)
    if sampling.temperature and not sampling.beams:
        off |= _WHEN_SAMPLING
    for key, value in off.items():
        if generation.get(key, value) != value:
            raise InputError(f"{key} {generation[key]!s:.80} is not implemented.")
    if any(len(word) > 1 for word in generation.get("bad_words_ids", [])):
        raise InputError("bad_words_ids is implemented only for words of one token.")
    if set(generation.get("suppress_tokens", [])) & set(stop_ids):
        raise InputError("suppress_tokens is not implemented for an end token.")
