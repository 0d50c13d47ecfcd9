"""The training loop: step, log, validate, call back, save, and stop cleanly."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Wrapped

from quillax import cluster
from quillax.batch import Batch
from quillax.common.console import log, progress
from quillax.config import Config, OptimizerConfig
from quillax.data.batching.batches import Batches
from quillax.errors import DivergedError, QuillaxError, Stopped
from quillax.model import Transformer, parameter_count
from quillax.model.kernels import JIT_CACHE_SIZE
from quillax.model.kernels.runtime import release_free_memory
from quillax.saved import checksums
from quillax.saved.checkpoints import Checkpoints
from quillax.saved.restoring import orbax
from quillax.saved.run_folder import Run, RunFolder, TrainResult
from quillax.train import assess, divergence
from quillax.train.callbacks import Callback, Snapshot
from quillax.train.feeder import Feeder
from quillax.train.metric_names import CALLBACKS_PENDING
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
MAX_STATE_BYTES_TO_PRECOMPILE = 2**27


class Fetched(NamedTuple):
    batch: Batch
    idle_seconds: float
    """How long the devices stood idle while it was read."""


class StopCause(NamedTuple):
    """Why the run must stop, as all hosts have agreed. Both are 0 if it need not."""

    signal_number: int
    exit_status: int
    """Of an error on any host."""

    @property
    def requested(self) -> bool:
        return self.signal_number != 0 or self.exit_status != 0


def step_program(config: Config, plan: Plan) -> Wrapped:
    """The jitted step. The state is donated: the new one takes its memory."""
    objective = objective_for(config.train)
    return _jitted_step(plan.model, config.optimizer.without_schedule(), objective)


@functools.lru_cache(JIT_CACHE_SIZE)
def _jitted_step(model: Transformer, config: OptimizerConfig, objective: Objective) -> Wrapped:
    step = functools.partial(train_step, model, config, objective=objective)
    shardings = state_shardings(model, config)
    return model.kernels.jit(step, donate_argnums=0, out_shardings=(shardings, None))


class Loop:
    """Hosts must run the same programs in the same order, so they branch only on what they share:
    the settings, the step's metrics, and values that they have all-reduced.
    """

    def __init__(
        self,
        run: Run,
        folder: RunFolder,
        checkpoints: Checkpoints,
        plan: Plan,
        batches: Batches,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.run = run
        self.config = run.config
        self.folder = folder
        self.checkpoints = checkpoints
        self.plan = plan
        self.callbacks = callbacks
        self.feeder = Feeder(batches, plan)
        self.validator = assess.Validator(plan, batches.corpus)
        self.stop_request = StopRequest()
        self.ends_with_sample = run.config.model.is_causal and not batches.is_packed
        self.deferred_error: BaseException | None = None
        """What has failed on this host. It is raised once the steps so far are saved."""

    def train(
        self, load_state: Callable[[], tuple[int, TrainState]], last_step: int
    ) -> TrainResult:
        """`load_state` returns the last completed step and its state. It overlaps compilation."""
        self.last_step = last_step
        with self.stop_request, contextlib.ExitStack() as cleanup:
            compiling = in_background(self._compile)
            self.start_step, self.state = load_state()
            step = self.start_step
            program = self.stop_request.wait_for(compiling)
            release_free_memory()
            metrics = cleanup.enter_context(MetricsLog(self.run, self.folder, step))
            self.monitor = Monitor(self.run, self.plan, metrics)
            cleanup.callback(self.checkpoints.wait)
            if step == 0 and self.run.history.origin:
                self.validator(self.state.params, step, self.stop_request.check)  # The baseline.
            self._finish_pending_callbacks(step)
            if step >= last_step:
                return self._result(
                    step, self.validator(self.state.params, step, self.stop_request.check)
                )
            self.precompiling = self._precompile()
            cleanup.callback(wait, self.precompiling)
            try:
                row = self._steps(program)
            except DivergedError as error:
                raise self._record_divergence(error) from None
            return self._result(last_step, row)

    def _steps(self, program: Compiled) -> Row:
        """Run the remaining steps, and return the last one's metrics."""
        settings, monitor = self.config.train, self.monitor
        in_flight: Dispatched | None = None  # The step whose metrics have not been read.
        next_batch = cluster.fail_together(lambda: self._fetch(self.start_step + 1, None))
        self.save_due = False
        self.saved_at = time.monotonic()
        with progress("training", self.last_step) as report, contextlib.ExitStack() as profile:
            monitor.restart_clock()
            for step in range(self.start_step + 1, self.last_step + 1):
                self._start_or_stop_profiler(step, profile)
                batch = next_batch
                is_overdue = time.monotonic() - self.saved_at > 60 * settings.save_minutes
                # Prefetch, so that hosts can agree to stop before a batch that one cannot read.
                if step < self.last_step:
                    with self._deferring_errors():
                        next_batch = self._fetch(step + 1, in_flight)
                finish_all_reduce = cluster.start_all_reduce_max(
                    self.stop_request.signal_number, is_overdue, self._local_exit_status
                )
                previous = in_flight
                in_flight = self._dispatch(program, step, batch)
                if previous:  # One step late, so that the devices always have work queued.
                    self._write(monitor.read(previous, report))
                self.checkpoints.wait(block=False)

                signal_number, any_overdue, exit_status = finish_all_reduce()
                stop = StopCause(signal_number, exit_status)
                self.save_due |= bool(any_overdue) or settings.saves_at(step)
                must_wait = stop.requested or self.save_due or self._is_evaluated(step)
                # Hosts see a step finish at different times, so only a single process may poll.
                if must_wait or (jax.process_count() == 1 and in_flight.is_done):
                    row = monitor.read(in_flight, report)
                    in_flight = None
                    self._after_step(row, stop)
        return row

    def _after_step(self, row: Row, stop: StopCause) -> None:
        """Validate, call back, log, save and stop, each if it is due."""
        step = row["step"]
        is_last = step == self.last_step
        is_evaluated = self._is_evaluated(step)
        if is_last and not self._weights_are_healthy(step):
            raise self.monitor.diverged(row)
        if self._validates(step) and not stop.requested:
            interrupting_signal = self._run_validation(row)
            stop = stop._replace(signal_number=interrupting_signal)
        if self._due_callbacks(step):
            if stop.requested:
                row[CALLBACKS_PENDING] = 1
            else:
                self._run_callbacks(row)
        self._write(row, always=is_evaluated)
        if is_evaluated:
            stop = stop._replace(exit_status=self._cluster_exit_status())
        if is_last or self._should_save(step, stopping=stop.requested):
            self._save(step)
        if stop.requested:
            raise self._stop_exception(step, stop)

    def _validates(self, step: int) -> bool:
        return step == self.last_step or step % self.config.train.eval_every == 0

    def _due_callbacks(self, step: int) -> list[Callback]:
        eval_every = self.config.train.eval_every
        return [
            callback
            for callback in self.callbacks
            if step == self.last_step or callback.is_due(step, eval_every)
        ]

    def _is_evaluated(self, step: int) -> bool:
        """Whether validation or a callback reads this step's weights."""
        return self._validates(step) or bool(self._due_callbacks(step))

    def _start_or_stop_profiler(self, step: int, profile: contextlib.ExitStack) -> None:
        folder = self.config.train.profile
        if folder and step - self.start_step == PROFILED_STEPS.start:
            profile.enter_context(jax.profiler.trace(folder))
        elif step - self.start_step == PROFILED_STEPS.stop:
            profile.close()

    def _fetch(self, step: int, in_flight: Dispatched | None) -> Fetched:
        started = time.perf_counter()
        try:
            batch = self.feeder.at(step)
        except QuillaxError:
            raise
        except Exception as error:
            raise QuillaxError(f"Could not read the data for step {step}: {error}") from error
        seconds = time.perf_counter() - started
        return Fetched(batch, seconds if in_flight is None or in_flight.is_done else 0.0)

    def _dispatch(self, program: Compiled, step: int, fetched: Fetched) -> Dispatched:
        inputs = StepInputs.at(self.config, step, self.run.steps)
        if self.run.history.ramp:
            inputs = inputs._replace(learning_rate=np.float32(self.monitor.learning_rate(step)))
        self.state, metrics = program(self.state, fetched.batch, inputs)
        return Dispatched(step, metrics, fetched.idle_seconds)

    def _should_save(self, step: int, *, stopping: bool) -> bool:
        """After a step that looks like divergence, a save waits for a good one if it can."""
        keep_every = self.config.train.keep_every
        if stopping or (keep_every and step % keep_every == 0):
            return self._weights_are_healthy(step)
        return self.save_due and not self.monitor.bad_steps

    def _weights_are_healthy(self, step: int) -> bool:
        if not (bad_steps := self.monitor.bad_steps):
            return True
        # The fault may lie in the batch. So try the last one that was good, or else the next.
        last_good = step - bad_steps
        probe_step = last_good if last_good > self.start_step else step + 1
        batch = cluster.fail_together(lambda: self._fetch(probe_step, None)).batch
        return divergence.weights_are_healthy(
            self.plan.model, self.config, self.state.params, batch
        )

    def _run_validation(self, row: Row) -> int:
        """Add the results to `row`. Returns the signal that interrupted it, or else 0."""
        wait(self.precompiling)
        batches = self.feeder.batches
        names = (source.name for source in batches.corpus.sources)
        row["epochs_by_source"] = dict(zip(names, batches.epochs(row["step"]), strict=True))
        if jax.process_count() > 1:
            # Once they are scoring, hosts cannot stop for one that fails. So they read first.
            with self._deferring_errors():
                self.validator.check_readable()
            if self._cluster_exit_status():
                return 0
        try:
            with self._deferring_errors() if jax.process_count() == 1 else contextlib.nullcontext():
                row |= self.validator(self.state.params, row["step"], self.stop_request.check)
        except Stopped as stop:
            return stop.signal_number
        self.monitor.restart_clock()
        return 0

    def _run_callbacks(self, row: Row) -> None:
        """Add their metrics to `row`. One that fails does not skip the others, since other hosts
        may be waiting in their collectives.
        """
        added: Row = {}
        for callback in self._due_callbacks(row["step"]):
            # New containers, so that a callback's edits do not reach the run.
            params = jax.tree.map(lambda x: x, self.state.params)
            metrics = copy.deepcopy(row | added)
            snapshot = Snapshot(
                row["step"], self.run.steps, metrics, self.plan.model, params, self.run.tokenizer
            )
            with self._deferring_errors(BaseException):  # Even sys.exit() waits for the save.
                added |= callback.metrics(snapshot)
        # All of their metrics or none, so that a resumed run can call them all again.
        has_failed = self._cluster_exit_status() != 0
        row |= {CALLBACKS_PENDING: 1} if has_failed else added
        self.monitor.restart_clock()

    def _finish_pending_callbacks(self, step: int) -> None:
        """Run those that a signal or a failure cut short, at the step that is resumed."""
        if not self._due_callbacks(step):
            return
        rows = [
            row for row in cluster.fail_together(self.folder.metric_rows) if row.get("step") == step
        ]
        is_pending = any(CALLBACKS_PENDING in row for row in rows)
        is_pending_on_all_hosts = cluster.all_reduce_min(is_pending)
        if not is_pending_on_all_hosts:
            return
        row = rows[-1]
        del row[CALLBACKS_PENDING]
        self._run_callbacks(row)
        if exit_status := self._cluster_exit_status():
            raise self._stop_exception(step, StopCause(signal_number=0, exit_status=exit_status))
        cluster.on_first(lambda: self.monitor.metrics.replace_last(row))

    def _write(self, row: Row, *, always: bool = False) -> None:
        with self._deferring_errors():
            self.monitor.write(row, always=always)

    def _save(self, step: int) -> None:
        cluster.on_first(self.monitor.metrics.upload)
        self.checkpoints.save(step, self.state._asdict())
        self.save_due = False
        self.saved_at = time.monotonic()

    @contextlib.contextmanager
    def _deferring_errors(self, kind: type[BaseException] = Exception) -> Iterator[None]:
        """A failure to read data, validate, call back or log must not cost the steps before it."""
        try:
            yield
        except kind as error:
            self.deferred_error = self.deferred_error or error

    @property
    def _local_exit_status(self) -> int:
        return cluster.exit_status(self.deferred_error) if self.deferred_error else 0

    def _cluster_exit_status(self) -> int:
        """Nonzero if any host has an error. All hosts must call this together."""
        (status,) = cluster.all_reduce_max(self._local_exit_status)
        return status

    def _stop_exception(self, step: int, stop: StopCause) -> BaseException:
        self.checkpoints.wait()
        log.info(f"Stopped at step {step}. {self.folder.newest_good_step()}")
        if stop.exit_status:
            return self.deferred_error or cluster.failure_elsewhere(stop.exit_status)
        return Stopped(stop.signal_number)

    def _compile(self) -> Compiled:
        inputs = StepInputs.at(self.config, 1, self.run.steps)
        lowered = step_program(self.config, self.plan).lower(
            self.plan.state, self.feeder.abstract(), inputs
        )
        # XLA releases the GIL while it compiles, so Orbax's slow import costs nothing here.
        in_background(orbax)
        return lowered.compile()

    def _precompile(self) -> list[Future[None]]:
        """Compile validation, checksums and sampling on cores that a small model leaves idle.

        Returns the background work to wait for, if any.
        """
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(self.state))
        if jax.device_count() > 1 or size > MAX_STATE_BYTES_TO_PRECOMPILE:
            return []
        # A copy, since the next step overwrites the state itself.
        state = jax.tree.map(lambda x: jax.device_put(np.array(x), x.sharding), self.state)

        def precompile() -> None:
            self.validator.precompile(state.params)
            checksums.hashes(state._asdict())
            if self.ends_with_sample:
                assess.sample(self.plan.model, self.run.tokenizer, state.params, tokens=1)

        return [in_background(precompile)]

    def _result(self, step: int, row: Row) -> TrainResult:
        tokens = step * self.monitor.tokens_per_step
        result = TrainResult(
            step=step,
            tokens=tokens,
            parameters=parameter_count(self.plan.model),
            flops=float(tokens * self.monitor.flops_per_token),
            val_loss=row.get("val_loss"),
            val_bits_per_byte=row.get("val_bits_per_byte"),
            tokens_per_second=self.monitor.tokens_per_second,
            sample=None,
        )
        if step < self.run.steps:
            return result
        contexts = self.config.train.eval_contexts
        losses = self.validator.at_contexts(self.state.params, contexts, self.stop_request.check)
        result = replace(result, val_loss_by_context=losses)
        self.checkpoints.wait()
        cluster.on_first(functools.partial(self.folder.finish, result))
        return self._with_sample(result) if self.ends_with_sample else result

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

    def _record_divergence(self, error: DivergedError) -> DivergedError:
        self.checkpoints.wait()
        cluster.on_first(self.monitor.metrics.upload)
        cluster.on_first(lambda: self.folder.note_divergence(str(error)))
        return DivergedError(
            f"{error} {self.folder.newest_good_step()}\nLower --optimizer.learning-rate in a new "
            "run or a branch, or use --rewind with --train.skip-batches."
        )
