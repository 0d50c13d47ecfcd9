"""Measure training and decoding speed on this hardware, with no data."""

from dataclasses import asdict

import quillax
from quillax.cli.flags import Flags, Parser, add_action, add_preset, add_sections, count, layers
from quillax.cli.output import print_result
from quillax.presets import DEFAULT_PRESET


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s [--preset NAME] [--only train|decode] [--SECTION.KEY VALUE]..."
    add_preset(parser)
    parser.add_argument("--only", choices=["train", "decode"], help="By default, both.")
    parser.add_argument("--precision", metavar="float32|bfloat16|int8", help="For decoding.")
    parser.add_argument(
        "--sequences", metavar="N", type=count, nargs="+", default=[1, 32], help="Decoded at once."
    )
    parser.add_argument("--seconds", metavar="N", type=count, default=3, help="To time each for.")
    add_action(parser, _bench)
    add_sections(parser)


def _bench(flags: Flags) -> None:
    from quillax import bench
    from quillax.model.kernels.runtime import tune_process

    tune_process()
    config = quillax.Config.from_preset(flags.preset or DEFAULT_PRESET).updated(*layers(flags))
    result = {} if flags.only == "decode" else asdict(bench.training(config, flags.seconds))
    if flags.only == "decode" or (not flags.only and config.model.is_causal):
        sequences = tuple(flags.sequences)
        result |= asdict(bench.decoding(config, flags.precision, sequences, flags.seconds))
    print_result(flags, result)
