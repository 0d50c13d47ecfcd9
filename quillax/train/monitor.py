"""Watching the steps go by: speed, progress, the metrics file and divergence."""

import math
import time
from typing import NamedTuple

from quillax.common.console import Report, log
from quillax.errors import DivergedError
from quillax.model import flops_per_token
from quillax.saved.run_folder import Run
from quillax.train.divergence import is_bad_step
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
        self.run, self.metrics = run, metrics
        self.tokens_per_step = run.config.train.batch_size * run.config.row_length
        self.vocab_size = plan.model.vocab_size
        self.flops_per_token = flops_per_token(
            plan.model, plan.row_length, freeze_embeddings=run.config.optimizer.freeze_embeddings
        )
        self.bad_steps = 0
        """How many steps in a row, up to the last one read, have been bad."""
        peak, mesh = plan.device.peak_flops, plan.model.kernels.mesh
        self._peak_tokens_per_second = (
            peak * mesh.size / self.flops_per_token if peak and mesh else None
        )
        self._last_read_at = time.perf_counter()
        self._steps = self._steps_at_last_row = 0
        self._seconds = self._seconds_at_last_row = 0.0
        self._data_wait = 0.0

    @property
    def tokens_per_second(self) -> float | None:
        """Over this process's steps, without compilation and validation."""
        if not self._steps:
            return self.metrics.last.get("tokens_per_second")
        return self._steps * self.tokens_per_step / self._seconds

    def learning_rate(self, step: int) -> float:
        return learning_rate(self.run.config.optimizer, step, self.run.steps, self.run.history.ramp)

    def restart_clock(self) -> None:
        self._last_read_at = time.perf_counter()

    def read(self, dispatched: Dispatched, report: Report) -> Row:
        """Wait for a step to finish, and describe it."""
        step, metrics, data_wait = dispatched
        loss, norm = float(metrics.loss), float(metrics.gradient_norm)
        now = time.perf_counter()
        self._steps += 1
        self._seconds += now - self._last_read_at
        self._last_read_at = now
        self._data_wait += data_wait
        recent_tokens = (self._steps - self._steps_at_last_row) * self.tokens_per_step
        speed = recent_tokens / (self._seconds - self._seconds_at_last_row)
        report(step, f"step {step:,}/{self.run.steps:,}  loss {loss:.3f}  {speed:,.0f} tokens/s")

        if not (math.isfinite(loss) and math.isfinite(norm)):
            log.warning(f"Step {step} was skipped: loss {loss:.3g}, gradient norm {norm:.3g}.")
        if is_bad_step(loss, norm, self.run.config, self.vocab_size):
            self.bad_steps += 1
        else:
            self.bad_steps = 0
        row = {
            "step": step,
            "loss": loss,
            "gradient_norm": norm,
            "learning_rate": self.learning_rate(step),
            "tokens": step * self.tokens_per_step,
            "tokens_per_second": round(speed, 1),
            "mfu": speed / self._peak_tokens_per_second if self._peak_tokens_per_second else None,
            "data_wait_seconds": round(self._data_wait, 6),
            "skipped_steps": int(metrics.skipped),
        }
        row |= {name: float(value) for name, value in metrics.custom.items()}
        if self.bad_steps >= BAD_STEPS_TO_DIVERGE:
            raise self.diverged(row)
        return row

    def diverged(self, row: Row) -> DivergedError:
        """Write the last row, and describe the failure."""
        self.write(row, always=True)
        step = row["step"]
        return DivergedError(
            f"Training diverged at step {step}: the loss is {row['loss']:.3g}, and has been bad "
            f"since step {step - self.bad_steps + 1}."
        )

    def write(self, row: Row, *, always: bool = False) -> None:
        if always or row["step"] % self.run.config.train.log_every == 0:
            self.metrics.write(row)
            self._steps_at_last_row = self._steps
            self._seconds_at_last_row = self._seconds
            self._data_wait = 0.0
