"""The keys of metrics.jsonl. This module does not import JAX."""

from quillax.errors import InputError

CALLBACKS_PENDING = "callbacks_pending"
"""Marks a step at which the run stopped before its callbacks had finished."""

STANDARD = frozenset(
    {
        "step",
        "tokens",
        "loss",
        "gradient_norm",
        "learning_rate",
        "tokens_per_second",
        "mfu",
        "data_wait_seconds",
        "skipped_steps",
        "val_loss",
        "val_bits_per_byte",
        "val_loss_by_source",
        "val_bits_per_byte_by_source",
        "epochs_by_source",
        CALLBACKS_PENDING,
    }
)
"""Any other key is a custom metric: an objective's, a callback's or a model part's."""

AUX_LOSS, STATISTIC = "aux_loss/", "statistic/"
"""The prefixes of what the model's parts report."""


def check_custom_name(name: object, owner: str) -> None:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InputError(
            f"{owner} returned a metric called {name!r:.80}. Give it a printable name."
        )
    if name in STANDARD or name.startswith((AUX_LOSS, STATISTIC)):
        raise InputError(f"{owner} returned the metric {name}, which is Quillax's own. Rename it.")
