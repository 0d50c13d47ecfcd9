"""Fit a scaling law to a sweep or a CSV file."""

import quillax
from quillax.cli.flags import Flags, Parser, add_action, count
from quillax.cli.output import print_json, print_table
from quillax.common.console import log


def add_flags(parser: Parser) -> None:
    parser.add_argument("source", metavar="DIR|FILE.csv", help="Columns: parameters, tokens, loss.")
    parser.add_argument("--predict", metavar="FLOPS", help="Give the best use of this budget.")
    parser.add_argument(
        "--bootstrap", metavar="N", type=count, default=1000, help="Fits for the intervals."
    )
    add_action(parser, _fit)


def _fit(flags: Flags) -> None:
    fit = quillax.fit(flags.source, flags.predict, flags.bootstrap)
    for warning in fit.warnings:
        log.warning(warning)
    if flags.json:
        print_json(fit)
        return
    print(f"L = E + A / N^alpha + B / D^beta, from {fit.runs:,} runs. {fit.counting}\n")
    _print_estimates(fit, fit.intervals)
    if held := fit.held_out:
        print(
            f"\nFitted without the {held.runs:,} largest runs, it misses them by "
            f"{held.mean_error:.1%} on average, and {held.max_error:.1%} at most."
        )
    if fit.isoflop:
        print("\nIsoFLOP minima:")
        keys = "flops", "parameters", "loss", "is_at_edge"
        print_table([{key: getattr(curve, key) for key in keys} for curve in fit.isoflop])
    if fit.isoflop_exponent is not None:
        print(f"The best size grows as FLOPs^{fit.isoflop_exponent:.3f}.")
    if best := fit.prediction:
        size = f" (--size {best.size})" if best.size else ""
        print(f"\nAt {best.flops:g} FLOPs{size}:")
        _print_estimates(best, best.intervals)
        if best.isoflop_parameters:
            print(f"The IsoFLOP minima point to {best.isoflop_parameters:,.0f} parameters.")


def _print_estimates(result: object, intervals: dict[str, list[float]]) -> None:
    print_table(
        [
            {"": name, "estimate": getattr(result, name), "5%": low, "95%": high}
            for name, (low, high) in intervals.items()
        ]
    )
