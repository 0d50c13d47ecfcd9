"""Continue a prompt, or a file of them."""

from quillax.bulk import complete_file
from quillax.cli.flags import (
    Flags,
    Parser,
    add_action,
    add_model,
    add_settings,
    given,
    opened,
    text,
)
from quillax.cli.output import print_json
from quillax.errors import InputError
from quillax.generate.options import Sampling


def add_flags(parser: Parser) -> None:
    add_model(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", type=text, help="The text to continue.")
    source.add_argument("--input", metavar="FILE.jsonl", help='One {"prompt": ...} a line.')
    parser.add_argument(
        "--output", metavar="FILE.jsonl", help="For --input's results. The same command resumes it."
    )
    add_action(parser, _generate)
    add_settings(parser, Sampling)


def _generate(flags: Flags) -> None:
    options = given(flags, Sampling)
    Sampling(**options)  # A bad option is refused before the model is opened.
    if flags.output is not None and flags.input is None:
        raise InputError("--output is for --input. For one prompt, redirect the command's output.")
    model = opened(flags)
    sampling = model.sampling(options)
    as_json = flags.json or sampling.logprobs is not None
    if flags.input is not None:
        completions = complete_file(model, flags.input, sampling, flags.output)
    elif sampling.n == 1 and not (as_json or sampling.beams):
        for piece in model.stream(flags.prompt, **options):
            print(piece, end="", flush=True)
        print()
        return
    else:
        completions = model.completions(flags.prompt, **options)
    for number, completion in enumerate(completions):
        if flags.output is not None:
            continue  # `complete_file` has written it.
        if as_json:
            print_json(completion)
            continue
        if number > 0:
            print("---")
        print(completion.text, flush=True)
