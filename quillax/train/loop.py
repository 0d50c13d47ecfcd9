"""The training loop: step, log, validate, save, and stop cleanly."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from quillax import cluster
from quillax.batch import Batch
from quillax.config import Config, OptimizerConfig
from quillax.console import log, progress
from quillax.data.batches import Batches
from quillax.errors import DivergedError, QuillaxError, Stopped
from quillax.model import Transformer, parameter_count
from quillax.model.kernels import PROGRAMS_KEPT
from quillax.model.kernels.runtime import release_free_memory
from quillax.saved import checksums
from quillax.saved.checkpoints import Checkpoints
from quillax.saved.restoring import orbax
from quillax.saved.run_folder import Run, RunFolder, TrainResult
from quillax.train import assess, soundness
from quillax.train.feeder import Feeder
from quillax.train.metrics import MetricsLog, Row
from quillax.train.monitor import Dispatched, Monitor
from quillax.train.objectives import Objective, objective_for
from quillax.train.plan import Plan
from quillax.train.signals import StopRequest, in_background
from quillax.train.step import (
    StepInputs,
    TrainState,
    state_shardings,
    train_step,
)

PROFILED_STEPS = range(3, 6)  # Counted from this process's first.
MOST_BYTES_TO_REHEARSE = 2**27


class Fetched(NamedTuple):
    batch: Batch
    idle_seconds: float
    """How long the devices stood idle while it was read."""


def step_program(config: Config, plan: Plan) -> Any:
    """The jitted step. It reuses the memory of the state that it is given."""
    objective = objective_for(config.train)
    return _jitted_step(plan.model, config.optimizer.without_schedule(), objective)


@functools.lru_cache(PROGRAMS_KEPT)
def _jitted_step(model: Transformer, config: OptimizerConfig, objective: Objective) -> Any:
    step = functools.partial(train_step, model, config, objective=objective)
    placed = state_shardings(model, config)
    return model.kernels.jit(step, donate_argnums=0, out_shardings=(placed, None))


class Loop:
    """Hosts must run the same programs in the same order, so they branch only on what they share:
    the settings, the step's metrics, and all-reduced values.
    """

    def __init__(
        self, run: Run, folder: RunFolder, checkpoints: Checkpoints, plan: Plan, batches: Batches
    ) -> None:
        self.run, self.config, self.folder, self.plan = run, run.config, folder, plan
        self.feeder, self.validate = Feeder(batches, plan), assess.Validator(plan, batches.corpus)
        self.checkpoints, self.stop = checkpoints, StopRequest()
        self.samples = run.config.model.is_causal and not batches.is_packed
        self.fault: Exception | None = None
        """What has failed on this host. It is raised once the steps so far are saved."""

    def train(self, begin: Callable[[], tuple[int, TrainState]], last_step: int) -> TrainResult:
        """`begin` gives the step that is done and its state, while the program compiles."""
        with self.stop, contextlib.ExitStack() as cleanup:
            compiling = in_background(self._compile)
            self.first_step, self.state = begin()
            step, program = self.first_step, self.stop.wait_for(compiling)
            release_free_memory()
            metrics = cleanup.enter_context(MetricsLog(self.run, self.folder, step))
            self.monitor = Monitor(self.run, self.plan, metrics)
            cleanup.callback(self.checkpoints.wait)
            if step == 0 and self.run.history.origin:
                self.validate(self.state.params, step, self.stop.check)  # What to improve on.
            if step < last_step:
                self.rehearsal = self._rehearse()
                cleanup.callback(wait, self.rehearsal)
                try:
                    step, row = last_step, self._steps(program, last_step)
                except DivergedError as error:
                    raise self._with_remedy(error) from None
            else:
                row = self.validate(self.state.params, step, self.stop.check)
            return self._result(step, row)

    def _steps(self, program: Any, last_step: int) -> Row:
        settings, monitor, done = self.config.train, self.monitor, self.first_step
        unread: Dispatched | None = None
        batch = cluster.together(lambda: self._fetch(done + 1, None))
        self.save_due, self.saved_at = False, time.monotonic()
        with progress("training", last_step) as report, contextlib.ExitStack() as profile:
            monitor.restart_clock()
            for step in range(done + 1, last_step + 1):
                if settings.profile and step - done == PROFILED_STEPS.start:
                    profile.enter_context(jax.profiler.trace(settings.profile))
                elif step - done == PROFILED_STEPS.stop:
                    profile.close()
                is_last, current = step == last_step, batch
                overdue: int = time.monotonic() - self.saved_at > 60 * settings.save_minutes
                if not is_last:  # A step ahead, so that hosts can agree to stop if one fails.
                    with self._noting_faults():
                        batch = self._fetch(step + 1, unread)
                agreed = cluster.start_all_reduce_max(
                    self.stop.signal_number, overdue, self._fault_status
                )
                previous, unread = unread, self._dispatch(program, step, current)
                if previous:  # One step late, so that the devices always have work queued.
                    self._write(monitor.read(previous, report))
                self.checkpoints.wait(block=False)

                signal_number, overdue, failed = agreed()
                stopping = bool(signal_number or failed)
                self.save_due |= bool(overdue) or settings.saves_at(step)
                validating = not stopping and (is_last or step % settings.eval_every == 0)
                # When a step finishes differs between hosts, so only a lone one may act on it.
                is_ready = jax.process_count() == 1 and unread.is_done
                if self.save_due or stopping or validating or is_ready:
                    row, unread = monitor.read(unread, report), None
                    if is_last and not self._weights_are_sound(step):
                        raise monitor.diverged(row)
                    if validating:
                        signal_number = self._validate_into(row)
                    self._write(row, always=validating or is_last)
                    if validating:
                        failed = cluster.all_reduce_max(self._fault_status)[0]
                    if is_last or self._should_save(step, stopping=bool(signal_number or failed)):
                        self._save(step)
                if signal_number or failed:
                    raise self._stopped(step, signal_number, failed)
        return row

    def _fetch(self, step: int, running: Dispatched | None) -> Fetched:
        started = time.perf_counter()
        try:
            batch = self.feeder.at(step)
        except QuillaxError:
            raise
        except Exception as error:
            raise QuillaxError(f"Could not read the data for step {step}: {error}") from error
        seconds = time.perf_counter() - started
        return Fetched(batch, seconds if running is None or running.is_done else 0.0)

    def _dispatch(self, program: Any, step: int, fetched: Fetched) -> Dispatched:
        inputs = StepInputs.at(self.config, step, self.run.steps)
        if self.run.history.ramp:
            inputs = inputs._replace(learning_rate=np.float32(self.monitor.learning_rate(step)))
        self.state, metrics = program(self.state, fetched.batch, inputs)
        return Dispatched(step, metrics, fetched.idle_seconds)

    def _should_save(self, step: int, *, stopping: bool) -> bool:
        """After a bad step, a save waits for a good one if it can."""
        keep_every = self.config.train.keep_every
        if stopping or (keep_every and step % keep_every == 0):
            return self._weights_are_sound(step)
        return self.save_due and not self.monitor.bad_steps

    def _weights_are_sound(self, step: int) -> bool:
        if not (bad_steps := self.monitor.bad_steps):
            return True
        # The fault may lie in the batch. So try the last one that was good, or else the next.
        other = step - bad_steps if step - bad_steps > self.first_step else step + 1
        batch = cluster.together(lambda: self._fetch(other, None)).batch
        return soundness.are_sound(self.plan.model, self.config, self.state.params, batch)

    def _validate_into(self, row: Row) -> int:
        """Returns the signal that cut the validation short, if one did."""
        wait(self.rehearsal)
        batches = self.feeder.batches
        names = (source.name for source in batches.corpus.sources)
        row["epochs_by_source"] = dict(zip(names, batches.epochs(row["step"]), strict=True))
        if jax.process_count() > 1:
            # Once they are scoring, hosts cannot stop for one that fails. So they read first.
            with self._noting_faults():
                self.validate.check_readable()
            if cluster.all_reduce_max(self._fault_status)[0]:
                return 0
        try:
            with self._noting_faults() if jax.process_count() == 1 else contextlib.nullcontext():
                row |= self.validate(self.state.params, row["step"], self.stop.check)
        except Stopped as stop:
            return stop.signal_number
        self.monitor.restart_clock()
        return 0

    def _write(self, row: Row, *, always: bool = False) -> None:
        with self._noting_faults():
            self.monitor.write(row, always=always)

    def _save(self, step: int) -> None:
        cluster.on_first(self.monitor.metrics.publish)
        self.checkpoints.save(step, self.state._asdict())
        self.save_due, self.saved_at = False, time.monotonic()

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        """A failure to read data, validate or log must not cost the steps before it."""
        try:
            yield
        except Exception as error:
            self.fault = self.fault or error

    @property
    def _fault_status(self) -> int:
        return cluster.exit_status(self.fault) if self.fault else 0

    def _stopped(self, step: int, signal_number: int, failed: int) -> BaseException:
        self.checkpoints.wait()
        log.info(f"Stopped at step {step}. {self.folder.newest_good_step()}")
        if failed:
            return self.fault or cluster.failure_elsewhere(failed)
        return Stopped(signal_number)

    def _compile(self) -> Any:
        inputs = StepInputs.at(self.config, 1, self.run.steps)
        lowered = step_program(self.config, self.plan).lower(
            self.plan.state, self.feeder.abstract(), inputs
        )
        in_background(orbax)  # Now that tracing is over, the interpreter is free.
        return lowered.compile()

    def _rehearse(self) -> list[Future[None]]:
        """A small model's steps leave cores idle, which can compile all that comes after them."""
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(self.state))
        if jax.device_count() > 1 or size > MOST_BYTES_TO_REHEARSE:
            return []
        # The next step uses up the state itself.
        state = jax.tree.map(lambda x: jax.device_put(np.array(x), x.sharding), self.state)

        def rehearse() -> None:
            self.validate.rehearse(state.params)
            checksums.hashes(state._asdict())
            if self.samples:
                assess.sample(self.plan.model, self.run.tokenizer, state.params, tokens=1)

        return [in_background(rehearse)]

    def _result(self, step: int, row: Row) -> TrainResult:
        tokens = step * self.monitor.step_tokens
        result = TrainResult(
            step=step,
            tokens=tokens,
            parameters=parameter_count(self.plan.model),
            flops=float(tokens * self.monitor.token_flops),
            val_loss=row.get("val_loss"),
            val_bits_per_byte=row.get("val_bits_per_byte"),
            tokens_per_second=self.monitor.tokens_per_second,
            sample=None,
        )
        if step < self.run.steps:
            return result
        contexts = self.config.train.eval_contexts
        losses = self.validate.at_contexts(self.state.params, contexts, self.stop.check)
        result = replace(result, val_loss_by_context=losses)
        self.checkpoints.wait()
        cluster.on_first(functools.partial(self.folder.finish, result))
        return self._with_sample(result) if self.samples else result

    def _with_sample(self, result: TrainResult) -> TrainResult:
        """The run is finished by now, whatever becomes of its sample."""
        try:
            sample = assess.sample(self.plan.model, self.run.tokenizer, self.state.params)
            result = replace(result, sample=sample)
            if cluster.is_first():
                self.folder.finish(result)
        except Exception as error:
            log.warning(f"The run has finished, but its sample failed: {error!r:.300}")
        return result

    def _with_remedy(self, error: DivergedError) -> DivergedError:
        self.checkpoints.wait()
        cluster.on_first(self.monitor.metrics.publish)
        cluster.on_first(lambda: self.folder.note_divergence(str(error)))
        return DivergedError(
            f"{error} {self.folder.newest_good_step()}\nLower --optimizer.learning-rate in a new "
            "run or a branch, or use --rewind with --train.skip-batches."
        )
