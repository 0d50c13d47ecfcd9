import base64
import csv
import html.parser
import itertools
import xml.etree.ElementTree

import pytest

import quillax
from quillax.saved.run_folder import History, Run, RunFolder, TrainResult
from quillax.scaling.law import Law
from tests.helpers import write_lines

HOSTILE = '=$x^$ <img src=x onerror="alert(1)"> 春'
TRUE = Law(1.0, 60.0, 300.0, 0.4, 0.4)


def make_sweep(folder):
    """Folders as finished runs leave them, whose losses follow a known law."""
    tokenizer = quillax.load_tokenizer("bytes")
    for number, (flops, width) in enumerate(
        itertools.product([1e12, 3e12, 1e13], [32, 48, 64, 96, 128])
    ):
        size = 24 * width**2
        tokens = round(flops / 6 / (size + 2 * width * 64))
        loss, run = (
            TRUE.loss(size, tokens),
            RunFolder(folder / (f"run{number}" if number else HOSTILE)),
        )
        config = quillax.Config.from_preset(model={"width": width}, train={"flops": flops})
        run.write(Run(config, tokenizer, History(2, "data", [])))
        run.finish(TrainResult(2, tokens, size, flops, loss, loss, 1e4, f"</pre>{HOSTILE}"))
        rows = [{"tokens": tokens // n, "loss": n * loss, "tokens_per_second": 1e4} for n in (2, 1)]
        rows[1] |= {"val_loss": loss, "epochs_by_source": {"text": tokens / 4e7}}
        write_lines(folder / run.path.name / "metrics.jsonl", rows)
    RunFolder(folder / "lost").write(Run(config, tokenizer, History(2, "data", [])))
    RunFolder(folder / "lost").note_divergence("At step 1.")
    return folder


class Parsed(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.sources, self.texts = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_a_sweeps_fit_counts_attention_and_flags_what_it_should(tmp_path):
    fit = quillax.fit(make_sweep(tmp_path), 1e14, bootstrap=20)
    assert (fit.alpha, fit.beta, fit.A) == pytest.approx((0.4, 0.4, 60), rel=1e-3)
    best = fit.prediction
    width = (best.parameters / 24) ** 0.5
    assert best.tokens * 6 * (best.parameters + 2 * width * 64) == pytest.approx(1e14, rel=1e-3)
    assert best.size is None  # These runs do not follow the dial.
    assert "lost (diverged)" in fit.warnings[0]
    assert "1 runs repeated their data" in fit.warnings[1]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_the_report_stands_alone_and_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.setattr("quillax.scaling.fitting.BOOTSTRAP_FITS", 20)
    out, figures = tmp_path / "report.html", tmp_path / "figures"
    quillax.write_report(make_sweep(tmp_path / "sweep"), out, figures)
    page = Parsed(out)
    assert {HOSTILE, f"</pre>{HOSTILE}", "diverged", "Scaling law"} <= set(page.texts)
    images = [
        base64.b64decode(each.removeprefix("data:image/svg+xml;base64,")) for each in page.sources
    ]
    assert [HOSTILE in xml.etree.ElementTree.fromstring(each).itertext() for each in images] == [
        False
    ] * 2 + [True] * 3

    assert (figures / "frontier.pdf").read_bytes().startswith(b"%PDF")
    with (figures / "validation.csv").open(encoding="utf-8-sig") as file:
        first = next(csv.DictReader(file))
    assert first["series"] == f"'{HOSTILE}"
    assert float(first["nats a token"]) == pytest.approx(
        TRUE.loss(24 * 32**2, float(first["tokens"]))
    )


def test_only_an_earlier_report_is_overwritten(trained_run, tmp_path):
    for _ in range(2):
        quillax.write_report(trained_run[0], tmp_path / "a.html")
    assert trained_run[1].sample.strip() in Parsed(tmp_path / "a.html").texts
    (tmp_path / "b.html").write_text("mine")
    with pytest.raises(quillax.InputError, match="not an earlier report"):
        quillax.write_report(trained_run[0], tmp_path / "b.html")
