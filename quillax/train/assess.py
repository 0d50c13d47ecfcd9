"""How the model is doing: validation during a run, and a sample at its end."""

from collections.abc import Callable
from dataclasses import replace

from quillax.console import log
from quillax.data.corpus import Corpus
from quillax.data.tokenizer import Tokenizer
from quillax.evaluate.perplexity import Score, Scorer
from quillax.generate.engine import Engine
from quillax.generate.job import Job
from quillax.generate.options import Sampling
from quillax.generate.programs import Programs
from quillax.model import Params
from quillax.model.transformer import Transformer
from quillax.train.metrics import Row
from quillax.train.plan import Plan

SAMPLE = Sampling(max_tokens=200, temperature=0.8, seed=0, no_speculation=True)


class Validator:
    def __init__(self, plan: Plan, corpus: Corpus) -> None:
        self.held_out, model = corpus.validation, plan.model
        self.scorer = Scorer(model, corpus.tokenizer, plan.row_length)

    def __call__(self, params: Params, step: int, check: Callable[[], None]) -> Row:
        """Fields for the step's row of metrics. `check` may raise between batches."""
        if not self.held_out:
            return {}
        scores = [
            self.scorer.score(params, source.tokens, report=lambda _: check())
            for source in self.held_out
        ]
        score = Score.mixed(scores, [source.weight for source in self.held_out])
        log.info(f"step {step:,}: val loss {score.loss:.4f}, {score.bits_per_byte:.4f} bits a byte")
        row: Row = {"val_loss": score.loss, "val_bits_per_byte": score.bits_per_byte}
        if len(scores) > 1:
            pairs = zip(self.held_out, scores, strict=True)
            row["val_loss_by_source"] = {source.name: each.loss for source, each in pairs}
            for name, loss in row["val_loss_by_source"].items():
                log.info(f"  {name}: {loss:.4f}")
        return row


def sample(model: Transformer, tokenizer: Tokenizer, params: Params) -> str:
    programs = Programs(model.clone(kernels=replace(model.kernels, once=True)), tokenizer, params)
    job = Job(tokenizer, model.config.context, tokenizer.encode("\n")[-1:], SAMPLE)
    return next(Engine(programs).in_order([job])).completion().text
