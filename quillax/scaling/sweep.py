"""Many runs from one command. They share one process, and so their data and their programs."""

import functools
import gc
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from upath import UPath

from quillax.common.console import log
from quillax.common.files import SWEEP_MARKER, PathLike, as_path, claim_folder, writing
from quillax.common.records import mark_folder
from quillax.config import ClusterConfig, Config
from quillax.data.corpus import vocabulary_size
from quillax.errors import DivergedError, InputError
from quillax.presets import DEFAULT_PRESET
from quillax.saved.run_folder import RunFolder
from quillax.scaling import cells
from quillax.scaling.cells import Cell, Layer
from quillax.scaling.scoring import with_comparable_losses
from quillax.train import resume
from quillax.train.dry_run import Estimate
from quillax.train.trainer import Trainer

Row = dict[str, Any]

# Under a job array, each task is a job of its own.
_ALONE = ClusterConfig(num_processes=1)
# A small cell would spend as long on these as on training.
_AT_THE_END = {"eval_every": 10**12, "save_every": 10**12}
# JAX keeps about 20 MB of traces for each shape of run, long after its programs have gone.
SHAPES_KEPT = 32


@dataclass(frozen=True)
class Sweep:
    """Every point of `grid`, at each budget of `flops` or else with each of `cooldowns`.

    `settings` are layers over the preset, as `Config.updated` takes them.
    """

    folder: PathLike
    settings: Sequence[Layer] = ()
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    flops: Sequence[float] = ()
    cooldowns: Sequence[float] = ()
    preset: str = DEFAULT_PRESET

    @functools.cached_property
    def tasks(self) -> list[list[Cell]]:
        """Runs that must be trained together: one cell, or a trunk after its cooldowns."""
        if not (self.grid or self.flops or self.cooldowns):
            raise InputError("Give --grid KEY=A,B or --flops C1,C2, to say what varies.")
        if self.flops and self.cooldowns:
            raise InputError("--flops and --cooldowns each set the budget. Give one.")
        base, found = Config.from_preset(self.preset, train=_AT_THE_END), []
        for point in cells.grid_points(self.grid):
            cell = cells.make_cell(base, self.settings, point)
            if not (self.flops or self.cooldowns):
                found.append([cell])
                continue
            size = vocabulary_size(cell.config.data)
            if self.cooldowns:
                found.append(cells.with_cooldowns(cell, self.cooldowns, size))
            for budget in sorted(set(self.flops)):
                found += [
                    [each] for each in cells.isoflop_cells(base, self.settings, point, budget, size)
                ]
        return found

    def dry_run(self) -> list[Row]:
        """Each run's cost. A cooldown's FLOPs leave out what it shares with its trunk."""
        claim_folder(as_path(self.folder), SWEEP_MARKER, "the sweep")
        rows = []
        for index, task in enumerate(self.tasks):
            for cell in task:
                cost = self._cost(cell, task[-1])
                unshared = 1 - (cell.branch_step or 0) / cost.steps
                sizes = {"parameters": cost.parameters, "steps": cost.steps, "tokens": cost.tokens}
                epochs = cost.epochs and max(cost.epochs.values())
                rows.append(
                    {"index": index, "name": cell.name}
                    | sizes
                    | {"flops": cost.flops * unshared, "epochs": epochs}
                )
        return rows

    def run(self, index: int | None = None, *, tune_process: bool = True) -> list[Row]:
        """Train what is not finished, or only the task with this number.

        `tune_process` is passed to `Trainer.fit`.
        """
        if index is not None and not 0 <= index < len(self.tasks):
            raise InputError(f"index is {index}, but must be from 0 to {len(self.tasks) - 1}.")
        chosen = list(enumerate(self.tasks)) if index is None else [(index, self.tasks[index])]
        folder = as_path(self.folder)
        claim_folder(folder, SWEEP_MARKER, "the sweep")
        runs = [cell for _, task in chosen for cell in task]
        for cell in runs:
            if earlier := RunFolder(self._path(cell)).existing_run():
                resume.continued(cell.config, earlier)
        if not runs[0].config.data.paths:
            raise InputError("No data was given. Name some text with --data.")
        with writing(folder):
            mark_folder(folder / SWEEP_MARKER)

        rows: list[Row] = []
        shapes: set[Hashable] = set()
        for number, task in chosen:
            for cell in task:
                _bound_jax_caches(shapes, cell.config)
                log.info(f"Run {len(rows) + 1} of {len(runs)}: {cell.name}")
                outcome = self._train(cell, task[-1], tune_process=tune_process)
                rows.append({"index": number, "name": cell.name} | outcome)
        if "data.weights" in self.grid:
            rows = with_comparable_losses(rows, folder)
        blank = dict.fromkeys(key for row in rows for key in row)
        return [blank | row for row in rows]

    def _cost(self, cell: Cell, trunk: Cell) -> Estimate:
        # Until its trunk reaches the fork, a cooldown is costed as the run that it equals.
        if cell.branch_step in RunFolder(self._path(trunk)).saved_steps():
            return Trainer(
                cell.config, self._path(cell), self._path(trunk), cell.branch_step
            ).dry_run()
        return Trainer(cell.config, self._path(cell)).dry_run()

    def _train(self, cell: Cell, trunk: Cell, *, tune_process: bool) -> Row:
        folder, source = RunFolder(self._path(cell)), RunFolder(self._path(trunk))
        columns = "parameters", "tokens", "val_loss", "val_bits_per_byte"
        diverged: Row = {"status": "diverged"} | dict.fromkeys(columns)
        needs_trunk = cell.branch_step and not (
            folder.saved_steps() or cell.branch_step in source.saved_steps()
        )
        if folder.divergence() or (needs_trunk and source.divergence()):
            return diverged
        try:
            if needs_trunk:
                trainer = Trainer(trunk.config, source.path, cluster=_ALONE)
                trainer.fit(cell.branch_step, tune_process=tune_process)
            parent = source.path if cell.branch_step else None
            trainer = Trainer(cell.config, folder.path, parent, cell.branch_step, _ALONE)
            result = trainer.fit(tune_process=tune_process)
        except DivergedError as error:
            log.warning(str(error).partition("\n")[0])
            return diverged
        by_context = {f"at_{n}": loss for n, loss in (result.val_loss_by_context or {}).items()}
        return {"status": "finished"} | {key: getattr(result, key) for key in columns} | by_context

    def _path(self, cell: Cell) -> UPath:
        return as_path(self.folder) / cell.name


def _bound_jax_caches(shapes: set[Hashable], config: Config) -> None:
    """Add this run's shape to those that have been traced, and forget them if they are many."""
    shape = config.model, config.optimizer.without_schedule(), config.train.batch_size
    if shape not in shapes and len(shapes) >= SHAPES_KEPT:
        jax.clear_caches()
        gc.collect()
        shapes.clear()
    shapes.add(shape)
