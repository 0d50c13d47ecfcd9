"""Which runs a sweep consists of."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quillax.config import Config
from quillax.errors import InputError
from quillax.files import shown
from quillax.model import Kernels, Transformer, flops_per_token
from quillax.sizes import LADDER, shape_for
from quillax.train.plan import count_steps

Layer = Mapping[str, Any]

MAX_CELLS = 10_000
SIZES_PER_BUDGET, TOKENS_PER_PARAMETER = 5, 20
FEWEST_STEPS = 20


@dataclass(frozen=True)
class Cell:
    """One run. A cooldown leaves the run that is its trunk at `branch_step`."""

    changes: dict[str, Any]
    config: Config
    branch_step: int | None = None

    @property
    def name(self) -> str:
        """Its folder. It depends on nothing else in the sweep, so a grid can be widened later."""
        full = ",".join(f"{key}={_shortest(value)}" for key, value in sorted(self.changes.items()))
        safe = re.sub(r"[^\w.,=+-]", "_", full, flags=re.ASCII)[:150]
        if safe == full:
            return safe
        return f"{safe}-{hashlib.sha256(ascii(full).encode()).hexdigest()[:8]}"


def _shortest(value: Any) -> str:
    """One spelling for each number."""
    try:
        number = float(value) if not isinstance(value, bool) else math.nan
    except TypeError, ValueError:
        return shown(value)  # A web address may hold a signature.
    if not math.isfinite(number) or (str(value).isdigit() and int(value) != number):
        return str(value).lower()
    spellings = (
        f"{number:.17f}".rstrip("0").rstrip(".") if number.is_integer() else repr(number),
        f"{number:.6g}",
    )
    return min((each.replace("e+", "e") for each in spellings if float(each) == number), key=len)


def grid_points(grid: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Every combination, the last key changing fastest."""
    keys = [key.replace("_", "-") for key in grid]
    for key, values in zip(keys, grid.values(), strict=True):
        if key.count(".") != 1:
            raise InputError(f"A grid's key is SECTION.KEY, as in train.seed, not {key!r:.60}.")
        if not values or isinstance(values, str) or len({*map(_shortest, values)}) < len(values):
            raise InputError(f"The grid's {key} needs a list of different values.")
    if (count := math.prod(map(len, grid.values()))) > MAX_CELLS:
        raise InputError(f"The grid has {count:,} cells, and the limit is {MAX_CELLS:,}.")
    return [dict(zip(keys, values, strict=True)) for values in itertools.product(*grid.values())]


def as_layer(changes: Mapping[str, Any]) -> Layer:
    layer: dict[str, dict[str, Any]] = {}
    for key, value in changes.items():
        section, _, name = key.partition(".")
        layer.setdefault(section, {})[name] = value
    return layer


def make_cell(base: Config, settings: Sequence[Layer], changes: dict[str, Any]) -> Cell:
    """A cell's own changes come last, except that the user's settings outrank its size dial."""
    dial = {key: value for key, value in changes.items() if key == "model.size"}
    rest = {key: value for key, value in changes.items() if key not in dial}
    config = base.updated(as_layer(dial), *settings, as_layer(rest))
    if dial and config.model.width != shape_for(dial["model.size"])["width"]:
        raise InputError("This sweep chooses the widths. To name them, use --grid model.size=A,B.")
    return Cell(changes, config)


def isoflop_cells(
    base: Config, settings: Sequence[Layer], changes: dict[str, Any], flops: float, vocab_size: int
) -> Iterator[Cell]:
    """Sizes around the one that would see the usual number of tokens for each parameter."""

    def at(size: int) -> Cell:
        return make_cell(base, settings, changes | {"model.size": size, "train.flops": flops})

    if "model.size" in changes:
        yield at(changes["model.size"])
        return
    cells = []
    for size in LADDER:
        config = (cell := at(size)).config
        model, is_frozen = _model(config, vocab_size), config.optimizer.freeze_embeddings
        cost = flops_per_token(model, config.row_length, freeze_embeddings=is_frozen)
        cells.append(
            (cell, math.log(flops / cost / (cost / 6) / TOKENS_PER_PARAMETER), flops / cost)
        )
        if len(cells) >= SIZES_PER_BUDGET and cells[-SIZES_PER_BUDGET // 2][1] < 0:
            break
    middle = min(range(len(cells)), key=lambda number: abs(cells[number][1]))
    chosen = cells[max(0, middle - SIZES_PER_BUDGET // 2) :][:SIZES_PER_BUDGET]
    usable = [
        cell
        for cell, _, tokens in chosen
        if tokens >= FEWEST_STEPS * cell.config.train.batch_size * cell.config.row_length
    ]
    if len(usable) < 3:
        raise InputError(
            f"{flops:g} FLOPs is too little: fewer than three sizes get {FEWEST_STEPS} steps. "
            "Raise it, or lower --train.batch-size."
        )
    yield from usable


def with_cooldowns(cell: Cell, budgets: Sequence[float], vocab_size: int) -> list[Cell]:
    """A run for each budget of tokens. The last is the trunk, which the others leave to cool down.

    They warm up in as many steps as it does, so each equals a run of its own from the start.
    """
    if cell.config.optimizer.schedule != "wsd":
        raise InputError("Cooldowns need --optimizer.schedule wsd, whose rate holds still.")
    configs = [cell.config.updated({"train": {"tokens": each}}) for each in sorted(set(budgets))]
    steps = [count_steps(each, _model(each, vocab_size), []) for each in configs]
    schedule, cells = cell.config.optimizer, list[Cell]()
    warmup = schedule.warmup * steps[-1]
    for config, own in zip(configs, steps, strict=True):
        fork = min(own - 1, math.floor(own * (1 - schedule.decay)))
        if config is not configs[-1]:
            if fork < max(1, warmup):
                raise InputError(
                    f"A cooldown at {config.train.tokens:,} tokens would start before the warmup "
                    "ends. Raise it, or lower --optimizer.warmup or --optimizer.decay."
                )
            config = config.updated({"optimizer": {"warmup": warmup / own}})
        changes = cell.changes | {"train.tokens": config.train.tokens}
        cells.append(Cell(changes, config, fork if len(cells) < len(configs) - 1 else None))
    return cells


def _model(config: Config, vocab_size: int) -> Transformer:
    return Transformer.sized(config.model, vocab_size, Kernels())
