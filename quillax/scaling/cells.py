"""Which runs a sweep consists of."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from quillax.common.files import shown
from quillax.config import Config
from quillax.config.sizes import LADDER, shape_for
from quillax.errors import InputError
from quillax.model import Kernels, Transformer, flops_per_token
from quillax.train.plan import count_steps

Layer = Mapping[str, Any]

MAX_CELLS = 10_000
SIZES_PER_BUDGET = 5
TOKENS_PER_PARAMETER = 20  # Chinchilla's ratio.
FEWEST_STEPS = 20


@dataclass(frozen=True)
class Cell:
    """One run. A cooldown branches from the longest run, its trunk, at `branch_step`."""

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
    """The shortest spelling of a value, so that 1e6, 1000000 and "1e6" name one folder."""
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
    """A cell's own changes come last, except that the user's settings override its `model.size`."""
    dial = {key: value for key, value in changes.items() if key == "model.size"}
    rest = {key: value for key, value in changes.items() if key not in dial}
    config = base.updated(as_layer(dial), *settings, as_layer(rest))
    if dial and config.model.width != shape_for(dial["model.size"])["width"]:
        raise InputError("This sweep chooses the widths. To name them, use --grid model.size=A,B.")
    return Cell(changes, config)


class _Candidate(NamedTuple):
    """One size that an IsoFLOP budget could be spent on."""

    cell: Cell
    steps: float
    log_excess: float
    """log(tokens per parameter / TOKENS_PER_PARAMETER). Below 0, the model is undertrained."""

    @classmethod
    def of(cls, cell: Cell, flops: float, vocab_size: int) -> "_Candidate":
        config = cell.config
        model, is_frozen = _model(config, vocab_size), config.optimizer.freeze_embeddings
        token_flops = flops_per_token(model, config.row_length, freeze_embeddings=is_frozen)
        tokens, parameters = flops / token_flops, token_flops / 6
        steps = tokens / (config.train.batch_size * config.row_length)
        return cls(cell, steps, math.log(tokens / parameters / TOKENS_PER_PARAMETER))


def isoflop_cells(
    base: Config, settings: Sequence[Layer], changes: dict[str, Any], flops: float, vocab_size: int
) -> Iterator[Cell]:
    """Sizes around the one that would see the usual number of tokens for each parameter."""

    def at(size: int) -> Cell:
        return make_cell(base, settings, changes | {"model.size": size, "train.flops": flops})

    if "model.size" in changes:
        yield at(changes["model.size"])
        return
    candidates: list[_Candidate] = []
    for size in LADDER:
        candidates.append(_Candidate.of(at(size), flops, vocab_size))
        # Stop once enough sizes are too large for the budget to centre the range on the best.
        too_large = [each for each in candidates if each.log_excess < 0]
        if len(candidates) >= SIZES_PER_BUDGET and len(too_large) > SIZES_PER_BUDGET // 2:
            break
    middle = min(range(len(candidates)), key=lambda index: abs(candidates[index].log_excess))
    first = max(0, middle - SIZES_PER_BUDGET // 2)
    chosen = candidates[first : first + SIZES_PER_BUDGET]
    usable = [each.cell for each in chosen if each.steps >= FEWEST_STEPS]
    if len(usable) < 3:
        raise InputError(
            f"{flops:g} FLOPs is too little: fewer than three sizes get {FEWEST_STEPS} steps. "
            "Raise it, or lower --train.batch-size."
        )
    yield from usable


def with_cooldowns(cell: Cell, budgets: Sequence[float], vocab_size: int) -> list[Cell]:
    """A run for each budget of tokens. The last is the trunk, from which the others branch.

    They warm up in as many steps as it does, so each equals a run of its own from the start.
    """
    if cell.config.optimizer.schedule != "wsd":
        raise InputError("Cooldowns need --optimizer.schedule wsd, which has a constant phase.")
    configs = [cell.config.updated({"train": {"tokens": each}}) for each in sorted(set(budgets))]
    steps = [count_steps(each, _model(each, vocab_size), []) for each in configs]
    schedule = cell.config.optimizer
    cells: list[Cell] = []
    warmup = schedule.warmup * steps[-1]
    for config, run_steps in zip(configs, steps, strict=True):
        fork = min(run_steps - 1, math.floor(run_steps * (1 - schedule.decay)))
        is_trunk = config is configs[-1]
        if not is_trunk:
            if fork < max(1, warmup):
                raise InputError(
                    f"A cooldown at {config.train.tokens:,} tokens would start before the warmup "
                    "ends. Raise it, or lower --optimizer.warmup or --optimizer.decay."
                )
            config = config.updated({"optimizer": {"warmup": warmup / run_steps}})
        changes = cell.changes | {"train.tokens": config.train.tokens}
        cells.append(Cell(changes, config, None if is_trunk else fork))
    return cells


def _model(config: Config, vocab_size: int) -> Transformer:
    return Transformer.sized(config.model, vocab_size, Kernels())
