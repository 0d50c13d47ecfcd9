"""Watching the steps go by: speed, progress, the metrics file and divergence."""

import math
import time
from typing import NamedTuple

from quillax.console import Report, log
from quillax.errors import DivergedError
from quillax.model import flops_per_token
from quillax.saved.run_folder import Run
from quillax.train.metrics import MetricsLog, Row
from quillax.train.plan import Plan
from quillax.train.schedule import learning_rate
from quillax.train.step import StepMetrics

BAD_STEPS_TO_DIVERGE = 10


class Dispatched(NamedTuple):
    """A step that the devices may still be working on."""

    step: int
    metrics: StepMetrics
    data_wait: float
    """Seconds that the devices stood idle for its batch."""

    @property
    def is_done(self) -> bool:
        return self.metrics.loss.is_ready()  # type: ignore[attr-defined]


class Monitor:
    def __init__(self, run: Run, plan: Plan, metrics: MetricsLog) -> None:
        self.run, self.metrics, mesh = run, metrics, plan.model.kernels.mesh
        self.step_tokens = run.config.train.batch_size * run.config.row_length
        self.worst_sane_loss = 2 * math.log(plan.model.vocab_size)  # Twice an untrained model's.
        self.bad_steps = 0
        peak = plan.device.peak_flops
        self._peak_speed = (
            peak and mesh and peak * mesh.size / flops_per_token(plan.model, plan.row_length)
        )
        self._clock = time.perf_counter()
        self._steps, self._seconds, self._data_wait = 0, 0.0, 0.0
        self._at_last_row = 0, 0.0

    @property
    def tokens_per_second(self) -> float | None:
        """Over this process's steps, without compilation and validation."""
        if not self._steps:
            return self.metrics.last.get("tokens_per_second")
        return self._steps * self.step_tokens / self._seconds

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def read(self, dispatched: Dispatched, report: Report, *, is_last: bool = False) -> Row:
        """Wait for a step to finish, and describe it."""
        step, metrics, data_wait = dispatched
        loss, norm = float(metrics.loss), float(metrics.gradient_norm)
        started, self._clock = self._clock, time.perf_counter()
        self._steps, self._seconds = self._steps + 1, self._seconds + self._clock - started
        self._data_wait += data_wait
        steps, seconds = self._at_last_row
        speed = (self._steps - steps) * self.step_tokens / (self._seconds - seconds)
        report(step, f"step {step:,}/{self.run.steps:,}  loss {loss:.3f}  {speed:,.0f} tokens/s")

        skipped = not math.isfinite(loss + norm)
        if skipped:
            log.warning(f"Step {step} was skipped: loss {loss:.3g}, gradient norm {norm:.3g}.")
        # When activations overflow, the norms give zeros: an untrained loss, but no gradient.
        is_bad = skipped or loss > self.worst_sane_loss or (norm == 0 and loss > 1)
        self.bad_steps = self.bad_steps + 1 if is_bad else 0
        row = {
            "step": step,
            "loss": loss,
            "gradient_norm": norm,
            "learning_rate": learning_rate(self.run.config.optimizer, step, self.run.steps),
            "tokens": step * self.step_tokens,
            "tokens_per_second": round(speed, 1),
            "mfu": speed / self._peak_speed if self._peak_speed else None,
            "data_wait_seconds": round(self._data_wait, 6),
            "skipped_steps": int(metrics.skipped),
        }
        if self.bad_steps >= (1 if is_last else BAD_STEPS_TO_DIVERGE):
            self.write(row, always=True)
            raise DivergedError(
                f"Training diverged at step {step}: the loss is {loss:.3g}, and has been bad since "
                f"step {step - self.bad_steps + 1}."
            )
        return row

    def write(self, row: Row, *, always: bool = False) -> None:
        if always or row["step"] % self.run.config.train.log_every == 0:
            self.metrics.write(row)
            self._at_last_row, self._data_wait = (self._steps, self._seconds), 0.0
