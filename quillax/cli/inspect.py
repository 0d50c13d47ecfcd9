"""Look at tokens, embeddings, attention, predictions, batches, or how updates scale."""

import quillax
from quillax.cli import inside
from quillax.cli.flags import (
    Flags,
    Parser,
    add_action,
    add_preset,
    add_sections,
    add_settings,
    count,
    given,
    layers,
    numbers,
    text,
)
from quillax.cli.output import escaped, print_json, print_table
from quillax.config import DataConfig
from quillax.errors import InputError
from quillax.presets import DEFAULT_PRESET


def add_flags(parser: Parser) -> None:
    views = parser.add_subparsers(required=True, metavar="VIEW")

    tokens = views.add_parser("tokens", help="A text's tokens, or each source's bytes a token.")
    tokens.add_argument("model", metavar="MODEL", help="A run, or anything data.tokenizer takes.")
    tokens.add_argument("--text", "--prompt", metavar="TEXT", type=text, help="The text to split.")
    add_action(tokens, _tokens)
    add_settings(tokens, DataConfig, {"paths", "text_key", "encoding", "special_tokens"})

    inside.add_views(views)

    batch = views.add_parser("batch", help="The rows that a run reads at any step.")
    batch.add_argument("run", metavar="RUN", help="A run folder.")
    batch.add_argument("--step", metavar="N", type=count, default=1, help="Counted from 1.")
    add_action(batch, _batch)
    add_settings(batch, DataConfig, DataConfig.LOCATIONS)

    check = views.add_parser("coordinates", help="Whether a few steps do as much at any width.")
    check.add_argument("--widths", metavar="A,B", type=numbers, default=[64, 128, 256, 512])
    add_preset(check)
    add_action(check, _coordinates)
    add_sections(check)


def _tokens(flags: Flags) -> None:
    from quillax.inspection.data import density

    config = DataConfig(**given(flags, DataConfig))
    if flags.text is None and not config.paths:
        raise InputError("Give --text to split, or --data to measure.")
    tokenizer = quillax.load_tokenizer(flags.model)
    ids = tokenizer.encode(flags.text or "")
    pieces = [tokenizer.spelling([token]) for token in ids]
    sources = [density(tokenizer, path, config) for path in config.paths]
    if flags.json:
        print_json({"token_ids": ids, "pieces": pieces, "sources": sources})
        return
    for token, piece in zip(ids, pieces, strict=True):
        print(f"{token:7}  {_quoted(piece)}")
    for each in sources:
        print(
            f"{each.source}: {each.bytes_per_token:.3f} bytes a token, "
            f"{each.tokens_per_character:.3f} tokens a character, in {each.bytes:,} bytes"
        )


def _batch(flags: Flags) -> None:
    from quillax.inspection.data import batch_of

    rows = batch_of(flags.run, flags.step, **given(flags, DataConfig))
    if flags.json:
        print_json({"step": flags.step, "rows": rows})
        return
    for number, row in enumerate(rows):
        print(f"{number:4}  {row.source}  {_quoted(row.text)}")
        if row.source_text is not None:
            print(f"      from {_quoted(row.source_text)}")
        if row.spelled_markers:
            print(f"      spelled as ordinary text: {', '.join(map(_quoted, row.spelled_markers))}")


def _coordinates(flags: Flags) -> None:
    from quillax.model.kernels.runtime import tune_process
    from quillax.scaling.coordinates import coordinate_check

    tune_process()
    config = quillax.Config.from_preset(flags.preset or DEFAULT_PRESET).updated(*layers(flags))
    result = coordinate_check(config, flags.widths)
    if flags.json:
        print_json(result)
        return
    print_table([*result.rows, {"width": "slope", **result.slopes}])
    print(
        "Flat: rates should transfer." if result.is_flat else "Not flat: rates will not transfer."
    )


def _quoted(piece: str) -> str:
    """In quotes, so that spaces show, and with control characters escaped."""
    return f'"{escaped(piece)}"'
