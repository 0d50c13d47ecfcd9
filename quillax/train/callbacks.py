"""Users' functions that run between steps and add metrics. This module does not import JAX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsFloat

from quillax.errors import InputError
from quillax.train.metric_names import check_custom_name

if TYPE_CHECKING:
    from quillax.model import Params, Transformer
    from quillax.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class Snapshot:
    """A run just after a step, as a callback sees it."""

    step: int
    steps: int
    """In the whole run."""
    metrics: Mapping[str, Any]
    """This step's row of metrics.jsonl so far."""
    model: "Transformer"
    params: "Params"
    """The next step reuses their memory, so keep only copies, as from `jax.device_get`."""
    tokenizer: "Tokenizer"


type CallbackFunction = Callable[[Snapshot], Mapping[str, SupportsFloat] | None]


@dataclass(frozen=True)
class Callback:
    """Calls `function` every so many steps, by default `train.eval_every`, and after the last."""

    function: CallbackFunction
    every: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"A callback must be a function, not {self.function!r:.80}.")
        if self.every is not None and not (isinstance(self.every, int) and self.every >= 1):
            raise InputError(
                f"A callback's every cannot be {self.every!r:.80}. Give a whole number of steps."
            )

    def is_due(self, step: int, eval_every: int) -> bool:
        return step % (self.every or eval_every) == 0

    def metrics(self, snapshot: Snapshot) -> dict[str, float]:
        """Call the function, and check what it returns."""
        owner = f"The callback {getattr(self.function, '__name__', type(self.function).__name__)}"
        try:
            result = self.function(snapshot)
        except Exception as error:
            error.add_note(f"{owner} raised this after step {snapshot.step:,}.")
            raise
        if result is None:
            return {}
        if not isinstance(result, Mapping):
            raise InputError(f"{owner} must return a dict of numbers or None, not {result!r:.80}.")
        for name, value in result.items():
            check_custom_name(name, owner)
            if name in snapshot.metrics:
                raise InputError(f"{owner} returned {name}, and the step already has that metric.")
            if not isinstance(value, SupportsFloat) or getattr(value, "shape", ()) != ():
                raise InputError(f"{owner} must return one number for {name}, not {value!r:.80}.")
        return {name: float(value) for name, value in result.items()}
