"""Tokenize a corpus into a folder that `train` and `eval` read."""

import quillax
from quillax.cli.flags import Flags, Parser, add_action, add_settings, count, given
from quillax.cli.output import print_result
from quillax.config import DataConfig


def add_flags(parser: Parser) -> None:
    parser.add_argument("out", metavar="OUT", help="The folder to make, or to finish.")
    parser.add_argument(
        "--shard-index", metavar="I", type=count, default=0, help="This job's number, from 0."
    )
    parser.add_argument(
        "--num-shards", metavar="N", type=count, default=1, help="How many jobs share the work."
    )
    add_action(parser, _prepare)
    settings = {"paths", "tokenizer", "text_key", "encoding", "validation", "special_tokens"}
    add_settings(parser, DataConfig, settings)


def _prepare(flags: Flags) -> None:
    config = DataConfig(**given(flags, DataConfig))
    shard = {"shard_index": flags.shard_index, "num_shards": flags.num_shards}
    print_result(flags, quillax.prepare(flags.out, config, **shard))
