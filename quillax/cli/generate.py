"""Continue a prompt, or a file of them."""

import argparse

import quillax
from quillax.cli.flags import Flags, add_action, add_model, add_settings, given, print_json, text
from quillax.generate.options import Sampling
from quillax.generate.prompts import read_prompts


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", type=text, help="The text to continue.")
    source.add_argument("--input", metavar="FILE.jsonl", help='One {"prompt": ...} a line.')
    add_action(parser, _generate)
    add_settings(parser, Sampling)


def _generate(flags: Flags) -> None:
    options = given(flags, Sampling)
    sampling = Sampling(**options)
    prompts = [flags.prompt] if flags.input is None else read_prompts(flags.input)
    model = quillax.LanguageModel(flags.model, flags.precision)
    if len(prompts) * sampling.n == 1 and not flags.json:
        for piece in model.stream(prompts[0], **options):
            print(piece, end="", flush=True)
        print()
        return
    for number, completion in enumerate(model.completions(prompts, **options)):
        if flags.json:
            print_json(completion)
        else:
            print("---\n" * (number > 0) + completion.text, flush=True)
