"""Watching the steps go by: speed, progress, the metrics file and divergence."""

import math
import time

from quillax.console import Report, log
from quillax.errors import DivergedError
from quillax.saved.run_folder import Run
from quillax.train.metrics import MetricsLog, Row
from quillax.train.schedule import learning_rate
from quillax.train.step import StepMetrics

BAD_STEPS_TO_DIVERGE = 10


class Monitor:
    def __init__(self, run: Run, vocab_size: int, metrics: MetricsLog) -> None:
        self.run, self.metrics = run, metrics
        self.step_tokens = run.config.train.batch_size * run.config.model.context
        self.worst_sane_loss = 2 * math.log(vocab_size)  # Twice an untrained model's.
        self.bad_steps = 0
        self._clock = time.perf_counter()
        self._steps, self._seconds = 0, 0.0
        self._at_last_row = 0, 0.0

    @property
    def tokens_per_second(self) -> float | None:
        """Over this process's steps, without compilation and validation."""
        if not self._steps:
            return self.metrics.last.get("tokens_per_second")
        return self._steps * self.step_tokens / self._seconds

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def read(
        self, step: int, metrics: StepMetrics, report: Report, *, is_last: bool = False
    ) -> Row:
        """Wait for a step to finish, and describe it."""
        loss, norm = float(metrics.loss), float(metrics.gradient_norm)
        started, self._clock = self._clock, time.perf_counter()
        self._steps, self._seconds = self._steps + 1, self._seconds + self._clock - started
        steps, seconds = self._at_last_row
        speed = (self._steps - steps) * self.step_tokens / (self._seconds - seconds)
        report(step, f"step {step:,}/{self.run.steps:,}  loss {loss:.3f}  {speed:,.0f} tokens/s")

        skipped = not math.isfinite(loss + norm)
        if skipped:
            log.warning(f"Step {step} was skipped: loss {loss:.3g}, gradient norm {norm:.3g}.")
        self.bad_steps = self.bad_steps + 1 if skipped or loss > self.worst_sane_loss else 0
        row = {
            "step": step,
            "loss": loss,
            "gradient_norm": norm,
            "learning_rate": learning_rate(self.run.config.optimizer, step, self.run.steps),
            "tokens": step * self.step_tokens,
            "tokens_per_second": round(speed, 1),
            "skipped_steps": int(metrics.skipped),
        }
        if self.bad_steps >= (1 if is_last else BAD_STEPS_TO_DIVERGE):
            self.write(row, always=True)
            raise DivergedError(
                f"Training diverged at step {step}: the loss is {loss:.3g}, and has been bad since "
                f"step {step - self.bad_steps + 1}. Nothing was saved after that.\n"
                "Try a lower --optimizer.learning-rate."
            )
        return row

    def write(self, row: Row, *, always: bool = False) -> None:
        if always or row["step"] % self.run.config.train.log_every == 0:
            self.metrics.write(row)
            self._at_last_row = self._steps, self._seconds
