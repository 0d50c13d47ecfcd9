"""GPT-2 124M in PyTorch for a fixed time, then the default recipe to the same loss on that corpus.

Flags that are not listed here go to `quillax train`.
"""

import tempfile
import time

from harness import TOY_MODEL, make_parser, model_flags, run_peer, run_quillax
from source_corpus import data_flags, write_corpus


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--corpus", help="A folder in which to keep the tokens between calls.")
    parser.add_argument("--seconds", type=int, default=240, help="The peer's, at most.")
    parser.add_argument("--rate", type=float, default=1e-3, help="The peer's learning rate.")
    parser.add_argument("--rows", type=int, default=32, help="Each side's batch size.")
    parser.add_argument("--share", type=float, default=0.3, help="Of the peer's tokens, at first.")
    parser.add_argument("--tries", type=int, default=2, help="Runs, each shorter if the last won.")
    flags, extra = parser.parse_known_args()
    shape = TOY_MODEL if flags.toy else {}

    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.corpus or scratch
        tokenizer = write_corpus(folder, shape.get("vocab_size", 50_257), is_toy=flags.toy)
        recipe = {"rows": flags.rows, "rate": flags.rate, "seconds": flags.seconds}
        corpus = {"folder": folder, "end_of_text": tokenizer.end_of_text}
        started = time.perf_counter()
        peer = run_peer(flags, "timed_run", shape=shape, **corpus, **recipe)
        print("PyTorch:", described(peer, started), flush=True)

        tokens = flags.share * peer["tokens"]
        options = "--preset=base-160m", *data_flags(folder), *model_flags(shape)
        for attempt in range(flags.tries):
            budget = f"--train.batch-size={flags.rows}", f"--train.tokens={round(tokens)}"
            started = time.perf_counter()
            ours = run_quillax("train", f"{scratch}/{attempt}", *options, *budget, *extra)
            ours["seconds"] = ours["tokens"] / ours["tokens_per_second"]
            has_won = ours["val_loss"] <= peer["val_loss"]
            verdict = f"{peer['seconds'] / ours['seconds']:.2f} x sooner" if has_won else "short"
            print(f"Quillax: {described(ours, started)}: {verdict}", flush=True)
            tokens *= 0.7 if has_won else 1.4


def described(run, started):
    return (
        f"loss {run['val_loss']:.4f} after {run['tokens']:,} tokens and {run['seconds']:.1f} s of "
        f"steps ({time.perf_counter() - started:.0f} s in all)"
    )


if __name__ == "__main__":
    main()
