"""The settings of the training loop."""

import functools
import itertools
import re
from dataclasses import dataclass
from typing import Literal

from quillax.common.plugins import is_import_path
from quillax.config.settings import (
    Count,
    Positive,
    ProperFraction,
    Seed,
    Settings,
    Size,
    setting,
)
from quillax.errors import InputError

Precision = Literal["float32", "bfloat16"]
InferencePrecision = Literal["float32", "bfloat16", "int8"]
Remat = Literal["none", "products", "full"]
BUDGETS = ("steps", "tokens", "epochs", "flops")


@dataclass(frozen=True)
class TrainConfig(Settings):
    """How long to train, in what batches, and how often to report and save."""

    PREFIX = "train."

    steps: Count | None = setting(None, "Budget in optimizer steps. Give one budget.")
    tokens: Count | None = setting(None, "Budget in tokens.")
    epochs: Positive | None = setting(None, "Budget in passes over the data. With no budget, one.")
    flops: Positive | None = setting(None, "Budget in floating-point operations.")
    batch_size: Size = setting(32, "Sequences a step, over all devices.")
    sequence_length: Size | None = setting(
        None, "Tokens in each of them. By default the model's context, or what the chats need."
    )
    micro_batch_size: Count | None = setting(
        None,
        "Sequences a device holds at once, for gradient accumulation. By default, as many as fit.",
    )
    seed: Seed = setting(0, "Decides the initial weights, the data order and dropout.")
    precision: Literal[Precision, "float8"] | None = setting(
        None, "Type of matmuls. By default bfloat16 where the hardware has it."
    )
    deterministic: bool = setting(
        False, "On a GPU, give up some speed for the same bits each time."
    )
    remat: Remat | None = setting(
        None,
        "Activation checkpointing. What a block recomputes in the backward pass: nothing, all but "
        "its matmuls, or everything. By default the least that fits.",
    )
    objective: str = setting(
        "cross-entropy",
        "What training minimises: cross-entropy on the next or the masked tokens, or "
        "my_package:objective.",
    )
    label_smoothing: ProperFraction = setting(
        0.0, "The fraction of each training target that is spread over the whole vocabulary."
    )
    embeddings_from: str | None = setting(
        None, "A model whose tokenizer and embeddings a new one starts with."
    )
    skip_batches: tuple[str, ...] = setting((), "Batches to leave out, such as 4100-4200.")
    log_every: Count = setting(10, "Steps between rows of metrics.jsonl.")
    eval_every: Count = setting(1000, "Steps between validations. The last step always has one.")
    eval_contexts: tuple[Size, ...] = setting((), "At the end, also validate at these contexts.")
    save_every: Count = setting(1000, "Steps between checkpoints. The last step always has one.")
    save_minutes: Positive = setting(30.0, "Also save when this long has passed without a save.")
    keep: Count = setting(3, "How many of the newest checkpoints to keep.")
    keep_every: Count | None = setting(None, "Also save and keep each multiple of this step.")
    tensorboard: str | None = setting(None, "A folder for TensorBoard's events.")
    wandb: str | None = setting(None, "A Weights & Biases project to log to.")
    profile: str | None = setting(None, "A folder for a profiler trace of three early steps.")

    @functools.cached_property
    def skipped_ranges(self) -> list[range]:
        spans = []
        for text in self.skip_batches:
            match = re.fullmatch(r"([1-9][0-9]{0,14})(?:-([0-9]{1,15}))?", text)
            span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
            if not span:  # It is malformed, or runs backwards.
                raise InputError(f"train.skip-batches cannot be {text!r}. Write 4100 or 4100-4200.")
            spans.append(span)
        spans.sort(key=lambda span: span.start)
        if any(a.stop > b.start for a, b in itertools.pairwise(spans)):
            raise InputError(
                f"The ranges in train.skip-batches overlap: {list(self.skip_batches)}."
            )
        return spans

    def saves_at(self, step: int) -> bool:
        is_kept = self.keep_every is not None and step % self.keep_every == 0
        return is_kept or step % self.save_every == 0

    def validate(self) -> None:
        _ = self.skipped_ranges
        given = [f"train.{name}" for name in BUDGETS if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(f"Give one budget, not {' and '.join(given)}.")
        if self.objective == "cross-entropy":
            return
        if not is_import_path(self.objective):
            raise InputError(
                f"train.objective cannot be {self.objective!r:.80}. Choose cross-entropy or "
                "my_package:objective."
            )
        if self.label_smoothing:
            raise InputError(
                f"train.label-smoothing is for cross-entropy, and {self.objective} would not see "
                "it. Set it to 0."
            )
