"""The views of `inspect` that look inside a model."""

from collections.abc import Callable
from typing import Any

from quillax.cli.flags import Flags, Parser, add_action, add_model, add_top, opened, text
from quillax.cli.output import print_json, print_tokens
from quillax.report.html import page_path, write_page


def add_views(views: Any) -> None:
    def view(name: str, action: Callable[[Flags], None], summary: str, text_help: str) -> Parser:
        parser = views.add_parser(name, help=summary, description=summary)
        add_model(parser)
        parser.add_argument(
            "--text", "--prompt", metavar="TEXT", type=text, required=True, help=text_help
        )
        add_action(parser, action)
        return parser

    parser = view("attention", _attention, "Each head's weights.", "A sentence, or a source.")
    parser.add_argument("--target", metavar="TEXT", type=text, help="By default, the model's own.")
    parser.add_argument(
        "--out", metavar="FILE.html", help="By default attention.html, unless --json."
    )

    parser = view("neighbors", _neighbors, "The nearest tokens.", 'As in "king - man + woman".')
    parser.add_argument("--out", metavar="FILE.html", help="Also plot them here.")
    add_top(parser, 10)

    parser = view("next", _next, "The likeliest next tokens.", "What comes before them.")
    parser.add_argument("--temperature", metavar="T", type=float, default=1.0, help="By default 1.")
    add_top(parser, 10)


def _attention(flags: Flags) -> None:
    from quillax.inspection.attention import attention_maps, by_character

    out = None if flags.json and flags.out is None else page_path(flags.out or "attention.html")
    lm = opened(flags)
    maps = attention_maps(lm, flags.text, flags.target)
    if out is not None:
        shown = []
        for each in maps:
            queries, keys, weights = by_character(lm.tokenizer, each)
            thousandths = (1000 * weights).round().astype(int).tolist()
            shown.append(
                {"name": each.name, "queries": queries, "keys": keys, "weights": thousandths}
            )
        write_page(out, "attention.html", name=lm.name, maps=shown)
    if not flags.json:
        print(out)
        return

    def pieces(ids: list[int]) -> list[str]:
        return [lm.tokenizer.spelling([token]) for token in ids]

    labelled = [
        each._asdict()
        | {"weights": each.weights.astype(float).round(7).tolist()}
        | {"queries": pieces(each.query_ids), "keys": pieces(each.key_ids)}
        for each in maps
    ]
    print_json({"maps": labelled})


def _neighbors(flags: Flags) -> None:
    from quillax.inspection.neighbors import neighbors

    out = None if flags.out is None else page_path(flags.out)
    found = neighbors(opened(flags), flags.text, flags.top)
    if out is not None:
        write_page(out, "neighbors.html", expression=flags.text, found=found)
    if flags.json:
        print_json(found)
        return
    print_tokens(
        [
            {"token_id": each.token_ids[0], "similarity": each.similarity, "text": each.text}
            for each in found.neighbors
        ]
    )


def _next(flags: Flags) -> None:
    tokens = opened(flags).next_tokens(flags.text, flags.top, flags.temperature)
    if flags.json:
        print_json({"tokens": tokens})
    else:
        print_tokens(list(map(vars, tokens)))
