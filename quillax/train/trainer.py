"""From settings and a folder to a finished run: check everything, then start the loop."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax

from quillax import cluster, sharding
from quillax.common.console import log
from quillax.common.files import PathLike
from quillax.config import ClusterConfig, Config
from quillax.data.batching.batches import Batches
from quillax.errors import InputError, QuillaxError, is_out_of_memory
from quillax.model import Kernels, parameter_count
from quillax.model.kernels import runtime
from quillax.model.kernels.hardware import Device
from quillax.saved.checkpoints import Checkpoints
from quillax.saved.run_folder import Run, TrainResult
from quillax.train.callbacks import Callback, CallbackFunction
from quillax.train.dry_run import Estimate, estimate
from quillax.train.feeder import rows_on
from quillax.train.loop import Loop
from quillax.train.plan import Plan
from quillax.train.plugin_checks import check_plugins
from quillax.train.preflight import Preflight
from quillax.train.recorded_data import remember_user_data
from quillax.train.start import first_state
from quillax.train.step import TrainState

MEBIBYTE = 2**20


@dataclass
class Trainer:
    """Trains `config` in `run_dir`, or carries on with the run that is there.

    A new run can take the weights of `from_model`. With `from_step` it is a branch, which also
    keeps the optimizer's state, the step and the place in the data. A plain function among
    the `callbacks` is called whenever the run validates.
    """

    config: Config
    run_dir: PathLike
    from_model: PathLike | None = None
    from_step: int | None = None
    cluster: ClusterConfig = ClusterConfig()  # noqa: RUF009
    callbacks: Sequence[Callback | CallbackFunction] = ()

    def dry_run(
        self, device: str | None = None, *, stop_after: int | None = None, rewind: int | None = None
    ) -> Estimate:
        """What `fit` would cost on its mesh, which need not exist here, or how it would refuse."""
        return estimate(self._preflight(stop_after, rewind), device)

    def fit(
        self, stop_after: int | None = None, *, rewind: int | None = None, tune_process: bool = True
    ) -> TrainResult:
        """Train to the end, or to step `stop_after` with the schedule unchanged.

        `rewind` first goes back to that kept step, and deletes the later ones. Asked for again,
        as a restarted job would, it does nothing. With `tune_process=False`, the allocator and
        JAX's dispatch are left alone, and steps on a CPU are slower.
        """
        callbacks = [c if isinstance(c, Callback) else Callback(c) for c in self.callbacks]
        runtime.enable_compile_cache()
        if tune_process:
            runtime.tune_process()
        cluster.join(self.cluster)
        runtime.refuse_cpu_fallback()
        preflight = cluster.fail_together(lambda: self._preflight(stop_after, rewind))
        run, plan, batches = _plan_run(preflight)
        folder = preflight.folder
        if self.from_model is not None:
            remember_user_data(self.run_dir, run.config.data)
        if preflight.result and preflight.rewind is None:
            log.info(f"{folder.path} has already finished.")
            return preflight.result
        if rewind is not None and preflight.rewind is None:
            log.info(f"This run was already rewound {run.history.last_rewind}, so it carries on.")

        with contextlib.ExitStack() as cleanup:
            cluster.on_first(functools.partial(_lock_folder, preflight, cleanup))
            _announce(run, plan, batches)
            checkpoints = Checkpoints(folder, run.config.train.keep, run.config.train.keep_every)
            load_state = functools.partial(_load_state, preflight, run, plan, checkpoints)
            try:
                loop = Loop(run, folder, checkpoints, plan, batches, callbacks)
                return loop.train(load_state, min(run.steps, stop_after or run.steps))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                raise QuillaxError(_memory_advice(run.config, plan)) from error

    def _preflight(self, stop_after: int | None, rewind: int | None) -> Preflight:
        return Preflight(
            self.config, self.run_dir, self.from_model, self.from_step, stop_after, rewind
        )


def _plan_run(preflight: Preflight) -> tuple[Run, Plan, Batches]:
    """Everything else that can refuse the run, before anything is compiled or written."""
    mesh = sharding.make_mesh(sharding.mesh_shape(preflight.config, jax.device_count()))
    device = Device.current()
    kernels = Kernels.for_training(preflight.config, mesh, device)
    corpus = cluster.fail_together(preflight.open_corpus)
    run, model = preflight.build_run(corpus, kernels)
    _check_hosts_agree("data", corpus.fingerprint)
    _check_hosts_agree("run folder", (run.steps, run.history.position, preflight.result))
    # Check the mesh again, now that the rows' length is known.
    sharding.mesh_shape(run.config, jax.device_count())
    cluster.fail_together(
        lambda: check_plugins(run.config, model, is_new_run=not preflight.existing_run)
    )
    # Hosts must choose alike, so they plan for the smallest among them.
    device = replace(device, memory=cluster.all_reduce_min(device.memory // MEBIBYTE) * MEBIBYTE)
    plan = Plan.choose(run.config, model, device)
    plan.check_memory()
    rows = rows_on(jax.local_devices(), plan, run.config.train.batch_size)
    return run, plan, Batches(corpus, run.config, run.history.position, rows)


def _check_hosts_agree(what: str, value: object) -> None:
    if not cluster.is_same_everywhere(value):
        raise InputError(
            f"This job's hosts do not see the same {what}. Give them one command, and a disk or a "
            "bucket that they share."
        )


def _lock_folder(preflight: Preflight, cleanup: contextlib.ExitStack) -> None:
    folder = preflight.folder
    folder.lock(cleanup)
    if not preflight.existing_run and folder.existing_run():
        raise InputError(f"Another job has just started a run in {folder.path}.")


def _load_state(
    preflight: Preflight, run: Run, plan: Plan, checkpoints: Checkpoints
) -> tuple[int, TrainState]:
    """The step that is done, and its state. The folder changes only once that is in memory."""
    folder, rewind = preflight.folder, preflight.rewind
    target = plan.state._asdict()
    saved_steps = cluster.fail_together(folder.saved_steps)
    _check_hosts_agree("checkpoints", saved_steps)
    if saved_steps or preflight.saved_steps:
        if rewind is None:
            step, tree = checkpoints.restore_newest_intact(target)
        else:
            step, tree = checkpoints.restore(target, rewind)
        state = TrainState(**tree)
        log.info(f"Resuming from step {step}.")
    else:
        step, state = first_state(run, plan)

    def record() -> None:
        folder.check_lock_still_held()
        if rewind is not None:
            folder.forget_result()
            checkpoints.discard_after(rewind)
        folder.write(run)

    cluster.on_first(record)
    return step, state


def _announce(run: Run, plan: Plan, batches: Batches) -> None:
    model = plan.model
    assert model.kernels.mesh is not None
    axes = [f"{axis} {size}" for axis, size in model.kernels.mesh.shape.items() if size > 1]
    log.info(
        f"{parameter_count(model):,} parameters; {run.steps:,} steps of {batches.size} x "
        f"{batches.context} tokens on {plan.device.name} ({', '.join(axes) or 'one device'})"
    )
    for source, epochs in zip(batches.corpus.sources, batches.epochs(run.steps), strict=True):
        log.info(f"{source.name}: {len(source.tokens):,} tokens, {epochs:.3g} epochs")
    log.info(f"Kernels: {model.kernels.describe(model.config, plan.row_length)}")
    if plan.micro_batches > 1 or model.remat != "none":
        log.info(
            f"Micro-batches: {plan.micro_batches} of {plan.micro_batch_size}; remat {model.remat}"
        )


def _memory_advice(config: Config, plan: Plan) -> str:
    return (
        f"Out of memory, with batch size {config.train.batch_size}, gradient accumulation over "
        f"{plan.micro_batches} micro-batches of {plan.micro_batch_size} a device, and "
        f"activation checkpointing (remat) '{plan.model.remat}'.\n"
        "Lower --train.micro-batch-size, set --train.remat full, or raise --mesh.fsdp or "
        "--mesh.tensor. None changes the result."
    )
