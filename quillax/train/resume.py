"""Which settings may change when a run resumes. This module does not import JAX."""

from collections.abc import Collection, Mapping

from quillax.config import BUDGETS, Config
from quillax.data.batching.position import batch_number
from quillax.data.corpus import Corpus
from quillax.errors import InputError
from quillax.saved.run_folder import Run
from quillax.tokenizers.tokenizer import Tokenizer

# A setting that is None is usually filled in from the saved run. But for these, None means
# something itself: that the budget is of another kind, or that there is no plug-in.
_NEVER_INHERITED = (*BUDGETS, "block", "feed_forward")

_FIXED = {
    # The data's fingerprint stands in for its other settings.
    "data": {"weights", "validation", "isolate_documents"},
    "train": {*BUDGETS, "batch_size", "sequence_length", "seed", "precision"}
    | {"embeddings_from", "label_smoothing", "objective"},
    **{section: set(Config().to_dict()[section]) for section in ("model", "optimizer")},
}


def continued(config: Config, run: Run) -> Config:
    """`config`, with its unset values taken from the run. Any real change is refused."""
    config, changes = fill_and_diff(config, run.config, _FIXED)
    if changes:
        raise InputError(
            f"This folder holds a run with other settings: {changes}.\n"
            "Use the same ones to resume, or name a new folder."
        )
    return config


def fixed_settings(config: Config) -> dict[str, object]:
    """The settings that decide the weights, given the data. A resumed run cannot change them."""
    values = config.to_dict()
    return {
        f"{section}.{key}": _comparable(config, key, values[section][key])
        for section, keys in _FIXED.items()
        for key in keys
    }


def fill_and_diff(
    new: Config, old: Config, fixed: Mapping[str, Collection[str]]
) -> tuple[Config, str]:
    """`new` with its unset `fixed` settings taken from `old`, and any differences as a message."""
    asked, saved = new.to_dict(), old.to_dict()
    changes = []
    for section, key in sorted((name, key) for name in fixed for key in fixed[name]):
        before, now = saved[section][key], asked[section][key]
        if now is None and key not in _NEVER_INHERITED and not _is_validation_path(key, before):
            asked[section][key] = before
        elif _comparable(new, key, now) != _comparable(old, key, before):
            changes.append(f"{section}.{key.replace('_', '-')} was {before}, now {now}")
    return Config().updated(asked), "; ".join(changes)


def check_same_data(corpus: Corpus, run: Run) -> None:
    check_same_tokenizer(corpus.tokenizer, run.tokenizer)
    if corpus.fingerprint != (before := run.history.data_fingerprint):
        raise InputError(
            f"This run was trained on other data: its fingerprint was {before}, "
            f"now {corpus.fingerprint}.\nUse the same data to resume, or name a new folder."
        )
    corpus.check_digests(run.history.data_digests)


def check_same_tokenizer(given: Tokenizer, own: Tokenizer) -> None:
    if given.fingerprint != own.fingerprint:
        raise InputError(f"The model's tokenizer is {own}, not {given}.")


def check_past_skips_unchanged(config: Config, run: Run, step: int) -> None:
    """Batches still to come may be skipped, but not those that the weights have seen."""

    def past_skips(each: Config) -> list[range]:
        skipped = each.train.skipped_ranges
        return [span for span in skipped if span.start <= batch_number(step, skipped)]

    if past_skips(config) != past_skips(run.config):
        raise InputError(
            f"train.skip-batches was {list(run.config.train.skip_batches)}, and the change affects "
            f"steps up to {step}, which are done. Add --rewind with a step before it."
        )


def _is_validation_path(key: str, value: object) -> bool:
    """Such a path is never inherited, since the run's record is untrusted. Nor is it compared,
    since the file may move, and the data's fingerprint covers its contents.
    """
    return key == "validation" and isinstance(value, str)


def _comparable(config: Config, key: str, value: object) -> object:
    """A setting's effect, so that two ways to write the same one are equal."""
    derived = {
        "mlp_ratio": config.model.hidden_width,
        "kv_heads": config.model.resolved_kv_heads,
        "head_dim": config.model.resolved_head_dim,
        "sequence_length": config.row_length,
    }
    if key in derived:
        return derived[key]
    return "any path" if _is_validation_path(key, value) else value
