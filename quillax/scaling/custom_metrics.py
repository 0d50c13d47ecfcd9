"""The metrics that a run's objective, callbacks and model parts added to metrics.jsonl."""

from collections.abc import Mapping, Sequence
from typing import Any

from quillax.scaling.runs import Summary
from quillax.train.metric_names import STANDARD


def custom_names(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """In the order in which they first appear."""
    names = (name for row in rows for name in row if not isinstance(row[name], dict))
    return [name for name in dict.fromkeys(names) if name not in STANDARD]


def final_values(run: Summary) -> dict[str, float | None]:
    """The last value of each that a finished run logged. None stands for one that is not finite."""
    rows = run.folder.metric_rows() if run.result else []
    latest = {name: value for row in rows for name, value in row.items()}
    return {name: latest[name] for name in custom_names([latest])}
