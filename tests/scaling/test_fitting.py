import itertools

import numpy as np
import pytest

import quillax
from quillax.scaling.law import Fitter, Law
from quillax.scaling.spreadsheets import read_columns

TRUE = Law(1.7, 400.0, 2000.0, 0.34, 0.37)
GRID = np.array([*itertools.product(np.geomspace(1e7, 1e9, 5), np.geomspace(1e9, 1e11, 5))]).T


def table(path, parameters, tokens, loss=None):
    loss = TRUE.loss(parameters, tokens) if loss is None else loss
    np.savetxt(
        path,
        np.c_[parameters, tokens, loss],
        delimiter=",",
        header="parameters,tokens,loss",
        comments="",
    )
    return path


def test_known_constants_and_the_best_use_of_a_budget_come_back(tmp_path):
    budget = 100 * 6e20
    fit = quillax.fit(table(tmp_path / "a.csv", *GRID), budget, bootstrap=20)
    assert [getattr(fit, name) for name in Law._fields] == pytest.approx(TRUE, rel=1e-3)
    _, a, b, alpha, beta = TRUE
    best = (alpha * a / (beta * b) * (budget / 6) ** beta) ** (1 / (alpha + beta))
    assert fit.prediction.parameters == pytest.approx(best, rel=0.01)
    assert fit.prediction.loss == pytest.approx(TRUE.loss(best, budget / 6 / best), rel=1e-4)
    assert (fit.held_out.runs, fit.held_out.max_error < 1e-4) == (6, True)

    twice = quillax.fit(table(tmp_path / "b.csv", *np.tile(GRID, 2)), bootstrap=20)
    assert (twice.alpha, twice.beta) == pytest.approx((fit.alpha, fit.beta), abs=1e-4)
    assert "25 rows repeat" in twice.warnings[0]


def test_an_outlier_among_the_largest_runs_shows_as_an_error_and_moves_nothing(tmp_path):
    loss = TRUE.loss(*GRID) * np.r_[np.ones(24), 1.1]
    fit = quillax.fit(table(tmp_path / "a.csv", *GRID, loss), bootstrap=20)
    assert fit.alpha == pytest.approx(TRUE.alpha, abs=0.01)
    assert fit.held_out.max_error == pytest.approx(1 - 1 / 1.1, abs=1e-3)


def test_intervals_are_as_wide_as_the_spread_between_experiments():
    def noisy(seed):
        return Fitter(
            *GRID, TRUE.loss(*GRID) * np.exp(np.random.default_rng(seed).normal(0, 0.005, 25))
        )

    spread = np.std([noisy(seed).law.alpha for seed in range(15)])
    estimated = np.mean(
        [np.std([law.alpha for law in noisy(seed).resampled(40)]) for seed in range(4)]
    )
    assert 0.6 < estimated / spread < 1.7


def test_isoflop_minima_and_edges(tmp_path):
    sizes, budgets = np.array([*itertools.product(np.geomspace(1e8, 1e9, 5), [2e19, 6e19, 1e22])]).T
    fit = quillax.fit(table(tmp_path / "a.csv", sizes, budgets / 6 / sizes), bootstrap=20)
    assert [curve.is_at_edge for curve in fit.isoflop] == [False, False, True]
    assert fit.isoflop_exponent == pytest.approx(TRUE.beta / (TRUE.alpha + TRUE.beta), abs=0.02)
    assert fit.warnings == ["At 1e+22 FLOPs the best size is on the edge of those tried."]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (GRID[:, :0], "There are 0"),
        (GRID[:, :10], "with 2 and 5"),
        (np.geomspace(1e6, 1e9, 9) * np.array([[1], [20]]), "cannot be told apart"),
        (
            np.geomspace(1e6, 1e9, 9) ** np.array([[1], [-1]]) * [[1], [1e18]],
            "cannot be told apart",
        ),
        ((*GRID, TRUE.loss(1e8, GRID[1])), "does not fall with size"),
    ],
)
def test_runs_that_cannot_determine_a_law_are_refused(tmp_path, columns, message):
    with pytest.raises(quillax.InputError, match=message):
        quillax.fit(table(tmp_path / "a.csv", *columns), bootstrap=20)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("parameters,tokens,loss\n1500000,2e9,2.125\n", "utf-8"),
        (
            "Läufe;;\r\n;;\r\nLoss;TOKENS; Parameters \r\n2,125;2,00E+09;1.500.000\r\n;;\r\n",
            "cp1252",
        ),
        ('note,parameters,tokens,loss\n"a, b","1,500,000","2,000,000,000.00",2.125', "utf-8-sig"),
        ("sep=;\nparameters;tokens;loss\n1\u202f500\xa0000;2.0e9;2,125\n", "utf-8"),
        ("parameters\ttokens\tloss\r1500000\t2E+09\t2.125\r", "utf-16"),
        ('parameters,tokens,loss\n"1,5E+06",2000000000,"2,125"\n', "utf-8"),
    ],
)
def test_a_csv_as_spreadsheets_save_it(tmp_path, text, encoding):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert read_columns(tmp_path / "a.csv", ["parameters", "tokens", "loss"]).T.tolist() == [
        [1.5e6, 2e9, 2.125]
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,2,", "line 2: loss is ''"),
        ("1,2,nan", "loss is 'nan'"),
        ("1,-2,3", "tokens"),
        ("1,2,3,5", "more cells"),
    ],
)
def test_no_bad_row_is_dropped(tmp_path, row, message):
    (tmp_path / "a.csv").write_text(f"parameters,tokens,loss\n{row}\n")
    with pytest.raises(quillax.InputError, match=message):
        quillax.fit(tmp_path / "a.csv")
