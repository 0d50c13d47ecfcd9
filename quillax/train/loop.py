"""The training loop: step, log, validate, save, and stop cleanly."""

import functools
from dataclasses import replace
from typing import Any

import jax

from quillax.console import log, progress
from quillax.data.batches import Batches
from quillax.evaluate.perplexity import Score, Scorer
from quillax.generate.engine import Engine, Request
from quillax.generate.options import Sampling
from quillax.model import Params, Transformer, parameter_count
from quillax.saved.checkpoints import Checkpoints, orbax
from quillax.saved.run_folder import Run, RunFolder, TrainResult
from quillax.train.feeder import Feeder
from quillax.train.metrics import MetricsLog, Row
from quillax.train.monitor import Monitor
from quillax.train.plan import BatchSplit
from quillax.train.signals import Background, StopRequest
from quillax.train.step import (
    StepInputs,
    TrainState,
    abstract_state,
    initial_state,
    key_data,
    train_step,
)

SAMPLE = Sampling(max_tokens=200, temperature=0.8, seed=0)


class Loop:
    def __init__(
        self, run: Run, folder: RunFolder, model: Transformer, batches: Batches, split: BatchSplit
    ) -> None:
        mesh = model.kernels.mesh
        assert mesh is not None
        self.run, self.config, self.folder, self.model = run, run.config, folder, model
        self.held_out = batches.corpus.validation
        self.feeder = Feeder(batches, split, mesh)
        self.abstract = abstract_state(model, run.config.optimizer, mesh)
        self.shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract)
        self.scorer = Scorer(model, run.tokenizer, batches.context)
        self.checkpoints = Checkpoints(folder.checkpoints, run.config.train.keep)
        self.stop = StopRequest()
        self.score: Score | None = None

    def train(self, last_step: int) -> TrainResult:
        with self.stop:
            compiling = Background(self._compile)
            step, state = Background(self._restore_or_start).result(self.stop.check)
            monitor = Monitor(
                self.run, self.model.vocab_size, MetricsLog(self.folder.metrics, step)
            )
            program = compiling.result(self.stop.check)
            try:
                if step < last_step:
                    step, state = last_step, self._steps(program, state, monitor, step, last_step)
                else:
                    self._validate(state.params, step)
                sample = self._sample(state.params) if step == self.run.steps else None
            finally:
                self.checkpoints.wait()
            result = TrainResult(
                step=step,
                tokens=step * monitor.step_tokens,
                parameters=parameter_count(self.model),
                val_loss=self.score.loss if self.score else None,
                val_bits_per_byte=self.score.bits_per_byte if self.score else None,
                tokens_per_second=monitor.tokens_per_second,
                sample=sample,
            )
            if step == self.run.steps:
                self.folder.finish(result)
            return result

    def _steps(
        self, program: Any, state: TrainState, monitor: Monitor, done: int, last_step: int
    ) -> TrainState:
        settings, unread, save_due = self.config.train, None, False
        with progress("training", last_step) as report:
            monitor.restart_clock()
            for step in range(done + 1, last_step + 1):
                inputs = StepInputs.at(self.config, step, self.run.steps)
                state, metrics = program(state, self.feeder.at(step), inputs)
                if unread:  # One step late, so that the devices always have work queued.
                    monitor.write(monitor.read(*unread, report))
                unread = step, metrics
                self.checkpoints.wait(block=False)

                is_last, stopping = step == last_step, bool(self.stop.signal_number)
                save_due |= is_last or stopping or step % settings.save_every == 0
                validating = is_last or step % settings.eval_every == 0
                if not (save_due or validating or metrics.loss.is_ready()):
                    continue
                row, unread = monitor.read(step, metrics, report, is_last=is_last), None
                try:
                    if validating and not stopping:
                        row |= self._validate(state.params, step) | self._epochs(step)
                        monitor.restart_clock()
                finally:  # Whatever ends a validation, the steps before it are kept.
                    monitor.write(row, always=validating)
                    if (save_due or self.stop.signal_number) and not monitor.bad_steps:
                        self.checkpoints.save(step, state._asdict())
                        save_due = False
                self.stop.check()
        return state

    def _compile(self) -> Any:
        step = functools.partial(train_step, self.model, self.config.optimizer)
        program = self.model.kernels.jit(
            step, donate_argnums=0, out_shardings=(self.shardings, None)
        )
        inputs = StepInputs.at(self.config, 1, self.run.steps)
        lowered = program.lower(self.abstract, self.feeder.at(1), inputs)
        Background(orbax)  # Only tracing needs the interpreter.
        return lowered.compile()

    def _restore_or_start(self) -> tuple[int, TrainState]:
        if restored := self.checkpoints.restore_newest(self.abstract._asdict()):
            log.info(f"Resuming from step {restored[0]}.")
            return restored[0], TrainState(**restored[1])
        start = functools.partial(initial_state, self.model, self.config.optimizer)
        program = self.model.kernels.jit(start, out_shardings=self.shardings)
        return 0, program(key_data(self.config.train.seed))

    def _validate(self, params: Params, step: int) -> Row:
        if not self.held_out:
            return {}
        scores = [
            self.scorer.score(params, source.tokens.blocks(), report=lambda _: self.stop.check())
            for source in self.held_out
        ]
        self.score = score = Score.mixed(scores, [source.weight for source in self.held_out])
        log.info(f"step {step:,}: val loss {score.loss:.4f}, {score.bits_per_byte:.4f} bits a byte")
        row: Row = {"val_loss": score.loss, "val_bits_per_byte": score.bits_per_byte}
        if len(scores) > 1:
            row["val_loss_by_source"] = {
                source.name: each.loss for source, each in zip(self.held_out, scores, strict=True)
            }
            for source, each in zip(self.held_out, scores, strict=True):
                log.info(f"  {source.name}: loss {each.loss:.4f}")
        return row

    def _epochs(self, step: int) -> Row:
        batches = self.feeder.batches
        names = (source.name for source in batches.corpus.sources)
        return {"epochs_by_source": dict(zip(names, batches.epochs(step), strict=True))}

    def _sample(self, params: Params) -> str:
        tokenizer = self.run.tokenizer
        model = self.model.clone(kernels=replace(self.model.kernels, usage="once"))
        updates = Engine(model, tokenizer).run(params, [Request(tokenizer.encode("\n"), SAMPLE)])
        return tokenizer.decode(token for update in updates for token in update.token_ids)
