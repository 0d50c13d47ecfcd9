"""One HTML file about runs, which needs nothing else."""

import base64
from collections.abc import Sequence

from upath import UPath

from quillax.common.files import PathLike, as_path, writing
from quillax.common.records import atomic_writer
from quillax.errors import InputError, suggest
from quillax.report import figures
from quillax.report.drawing import drawn
from quillax.report.html import page_path, write_page
from quillax.scaling import comparison, fitting
from quillax.scaling.law import Fitter
from quillax.scaling.points import points_of
from quillax.scaling.runs import Summary, read_runs
from quillax.scaling.scoring import comparable_scores
from quillax.scaling.spreadsheets import as_csv

FORMATS = ("pdf", "png", "svg")
MAX_SAMPLES = 12


def write_report(
    locations: PathLike | Sequence[PathLike],
    out: PathLike,
    figures_folder: PathLike | None = None,
    figure_format: str = "pdf",
) -> list[str]:
    """Write the page, and if asked each figure with its CSV. Returns the files' names."""
    if figure_format not in FORMATS:
        raise InputError(
            f"figure-format cannot be {figure_format}. {suggest(figure_format, FORMATS)}"
        )
    target = page_path(out)
    runs = read_runs(locations)
    scores = comparable_scores(runs)
    scaling, law = _scaling(runs)
    shown = [*scaling, *figures.by_context(runs), *figures.curves(runs, scores)]
    groups = comparison.compared(runs, scores) if len(runs) > 1 else []
    ranked = sorted(runs, key=scores.rank)

    write_page(
        target,
        "page.html",
        runs=runs,
        scores=scores,
        law=law,
        groups=groups,
        columns=[key for key in groups[0] if any(row[key] for row in groups)] if groups else [],
        images=[(each.title, base64.b64encode(drawn(each, "svg")).decode()) for each in shown],
        samples=[run for run in ranked if run.result and run.result.sample][:MAX_SAMPLES],
    )
    files: dict[UPath, bytes] = {}
    for figure in shown if figures_folder is not None else []:
        stem = as_path(figures_folder or "") / figure.name
        files[stem.with_suffix(f".{figure_format}")] = drawn(figure, figure_format)
        files[stem.with_suffix(".csv")] = as_csv(figure.rows()).encode("utf-8-sig", "replace")
    for path, content in files.items():
        with writing(path), atomic_writer(path) as file:
            file.write(content)
    return [str(path) for path in [target, *files]]


def _scaling(runs: Sequence[Summary]) -> tuple[list[figures.Figure], fitting.Fit | str | None]:
    """The figures that these runs allow, and their law or why there is none."""
    found: list[figures.Figure] = []
    if len({(run.config.model.width, run.config.model.layers) for run in runs}) < 3:
        return found, None
    try:
        points = points_of(runs)
        found += figures.parabolas(points)
        fitter = Fitter(points.parameters, points.tokens, points.loss)
        resampled = fitter.resampled(fitting.BOOTSTRAP_FITS)
        law = fitting.described(points, fitter.law, resampled)
    except InputError as refusal:
        return found, str(refusal)
    return [*found, figures.frontier_figure(points, fitter.law, resampled)], law
