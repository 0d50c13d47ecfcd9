"""The training loop: step, log, validate, save, and stop cleanly."""

import contextlib
import functools
import time
from concurrent.futures import Future, wait
from typing import Any

import jax
import numpy as np

from quillax import cluster
from quillax.config import Config, OptimizerConfig
from quillax.console import log, progress
from quillax.data.batches import Batches
from quillax.errors import DivergedError, Stopped
from quillax.model import Transformer, flops_per_token, parameter_count
from quillax.model.kernels import PROGRAMS_KEPT
from quillax.model.kernels.runtime import release_free_memory
from quillax.saved.checkpoints import Checkpoints, checksums, orbax
from quillax.saved.run_folder import Run, RunFolder, TrainResult
from quillax.train import assess
from quillax.train.feeder import Feeder
from quillax.train.metrics import MetricsLog, Row
from quillax.train.monitor import Dispatched, Monitor
from quillax.train.plan import Plan
from quillax.train.signals import StopRequest, in_background
from quillax.train.start import first_state
from quillax.train.step import (
    StepInputs,
    TrainState,
    state_shardings,
    train_step,
)

PROFILED_STEPS = range(3, 6)  # Counted from this process's first.
MOST_BYTES_TO_REHEARSE = 2**27


def step_program(config: Config, plan: Plan) -> Any:
    """The jitted step. It reuses the memory of the state that it is given."""
    return _jitted_step(
        plan.model, config.optimizer.without_schedule(), config.train.label_smoothing
    )


@functools.lru_cache(PROGRAMS_KEPT)
def _jitted_step(model: Transformer, config: OptimizerConfig, smoothing: float) -> Any:
    step = functools.partial(train_step, model, config, smoothing=smoothing)
    placed = state_shardings(model, config)
    return model.kernels.jit(step, donate_argnums=0, out_shardings=(placed, None))


class Loop:
    def __init__(self, run: Run, folder: RunFolder, plan: Plan, batches: Batches) -> None:
        self.run, self.config, self.folder, self.plan = run, run.config, folder, plan
        self.feeder, self.validate = Feeder(batches, plan), assess.Validator(plan, batches.corpus)
        self.checkpoints = Checkpoints(folder, run.config.train.keep, run.config.train.keep_every)
        self.stop = StopRequest()
        self.samples = run.config.model.is_causal and not batches.is_packed

    def train(self, last_step: int) -> TrainResult:
        with self.stop, contextlib.ExitStack() as cleanup:
            compiling = in_background(self._compile)
            step, self.state = self._restore_or_start()
            program = self.stop.wait_for(compiling)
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
                    step, row = last_step, self._steps(program, step, last_step)
                except DivergedError as error:
                    raise self._with_remedy(error) from None
            else:
                row = self.validate(self.state.params, step, self.stop.check)
            return self._result(step, row)

    def _steps(self, program: Any, done: int, last_step: int) -> Row:
        settings, monitor = self.config.train, self.monitor
        unread: Dispatched | None = None
        save_due, self.saved_at = False, time.monotonic()
        with progress("training", last_step) as report, contextlib.ExitStack() as profile:
            monitor.restart_clock()
            for step in range(done + 1, last_step + 1):
                if settings.profile and step - done == PROFILED_STEPS.start:
                    profile.enter_context(jax.profiler.trace(settings.profile))
                elif step - done == PROFILED_STEPS.stop:
                    profile.close()
                overdue: int = time.monotonic() - self.saved_at > 60 * settings.save_minutes
                agreed = cluster.start_vote(self.stop.signal_number, overdue)
                previous, unread = unread, self._dispatch(program, step, unread)
                if previous:  # One step late, so that the devices always have work queued.
                    monitor.write(monitor.read(previous, report))
                self.checkpoints.wait(block=False)

                stopping, overdue = agreed()
                is_last = step == last_step
                save_due |= is_last or bool(stopping or overdue) or settings.saves_at(step)
                validating = not stopping and (is_last or step % settings.eval_every == 0)
                if save_due or validating or unread.is_done:
                    row, unread = monitor.read(unread, report, is_last=is_last), None
                    stopping = stopping or (self._validate_into(row) if validating else 0)
                    monitor.write(row, always=validating or is_last)
                    if (save_due or stopping) and not monitor.bad_steps:
                        self._save(step)
                        save_due = False
                if stopping:
                    self.checkpoints.wait()
                    log.info(f"Stopped at step {step}. {self.folder.newest_good_step()}")
                    raise Stopped(stopping)
        return row

    def _dispatch(self, program: Any, step: int, previous: Dispatched | None) -> Dispatched:
        started = time.perf_counter()
        batch = self.feeder.at(step)
        idle = previous is None or previous.is_done
        data_wait = idle * (time.perf_counter() - started)
        self.state, metrics = program(
            self.state, batch, StepInputs.at(self.config, step, self.run.steps)
        )
        return Dispatched(step, metrics, data_wait)

    def _validate_into(self, row: Row) -> int:
        """Returns the signal that cut the validation short, if one did."""
        wait(self.rehearsal)
        batches = self.feeder.batches
        names = (source.name for source in batches.corpus.sources)
        row["epochs_by_source"] = dict(zip(names, batches.epochs(row["step"]), strict=True))
        try:
            row |= self.validate(self.state.params, row["step"], self.stop.check)
        except Stopped as stop:
            return stop.signal_number
        except Exception:
            # A fault in validation must not cost the steps before it. Hosts can only save together.
            if jax.process_count() == 1 and not self.monitor.bad_steps:
                self.monitor.write(row)
                self._save(row["step"])
            raise
        self.monitor.restart_clock()
        return 0

    def _save(self, step: int) -> None:
        cluster.on_first(self.monitor.metrics.publish)
        self.checkpoints.save(step, self.state._asdict())
        self.saved_at = time.monotonic()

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
            checksums(state._asdict())
            if self.samples:
                assess.sample(self.plan.model, self.run.tokenizer, state.params, tokens=1)

        return [in_background(rehearse)]

    def _restore_or_start(self) -> tuple[int, TrainState]:
        if restored := self.checkpoints.restore(self.plan.state._asdict()):
            log.info(f"Resuming from step {restored[0]}.")
            return restored[0], TrainState(**restored[1])
        return first_state(self.run, self.plan)

    def _result(self, step: int, row: Row) -> TrainResult:
        model, finished = self.plan.model, step == self.run.steps
        params, contexts = self.state.params, self.config.train.eval_contexts * finished
        result = TrainResult(
            step=step,
            tokens=step * self.monitor.step_tokens,
            parameters=parameter_count(model),
            flops=float(
                step * self.monitor.step_tokens * flops_per_token(model, self.plan.row_length)
            ),
            val_loss=row.get("val_loss"),
            val_bits_per_byte=row.get("val_bits_per_byte"),
            tokens_per_second=self.monitor.tokens_per_second,
            sample=assess.sample(model, self.run.tokenizer, params)
            if finished and self.samples
            else None,
            val_loss_by_context=self.validate.at_contexts(params, contexts, self.stop.check),
        )
        self.checkpoints.wait()
        if finished:
            cluster.on_first(lambda: self.folder.finish(result))
        return result

    def _with_remedy(self, error: DivergedError) -> DivergedError:
        self.checkpoints.wait()
        self.monitor.metrics.publish()
        cluster.on_first(lambda: self.folder.note_divergence(str(error)))
        return DivergedError(
            f"{error} {self.folder.newest_good_step()}\nLower --optimizer.learning-rate in a new "
            "run or a branch, or use --rewind with --train.skip-batches."
        )
