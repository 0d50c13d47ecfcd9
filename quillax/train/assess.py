"""How the model is doing: validation during a run, and a sample at its end."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from quillax.common.console import log
from quillax.data.corpus import Corpus
from quillax.data.storage.stream import TokenStream
from quillax.errors import InputError, is_out_of_memory
from quillax.evaluate.perplexity import Score, Scorer, window_sizes
from quillax.generate.engine import Engine
from quillax.generate.job import Job
from quillax.generate.options import Sampling
from quillax.generate.programs import Programs
from quillax.model import Params
from quillax.model.transformer import Transformer
from quillax.tokenizers.tokenizer import Tokenizer
from quillax.train.metrics import Row
from quillax.train.plan import Plan

SAMPLE = Sampling(temperature=0.8, seed=0, no_speculation=True)


class Validator:
    def __init__(self, plan: Plan, corpus: Corpus) -> None:
        self.held_out = corpus.validation
        self.model = plan.model.clone(kernels=replace(plan.model.kernels, float8=False))
        self.scorer = Scorer(self.model, corpus.tokenizer, plan.row_length)

    def __call__(self, params: Params, step: int, check_stop: Callable[[], None]) -> Row:
        """Fields for the step's row of metrics. `check_stop` may raise between batches."""
        if not self.held_out:
            return {}
        score, scores = self._scores(self.scorer, params, check_stop)
        log.info(f"step {step:,}: val loss {score.loss:.4f}, {score.bits_per_byte:.4f} bits a byte")
        row: Row = {"val_loss": score.loss, "val_bits_per_byte": score.bits_per_byte}
        if len(scores) > 1:
            pairs = list(zip((source.name for source in self.held_out), scores, strict=True))
            row["val_loss_by_source"] = {name: each.loss for name, each in pairs}
            row["val_bits_per_byte_by_source"] = {name: each.bits_per_byte for name, each in pairs}
            for name, loss in row["val_loss_by_source"].items():
                log.info(f"  {name}: {loss:.4f}")
        return row

    def precompile(self, params: Params) -> None:
        """Compile what validation needs, by scoring one batch."""
        if self.held_out:
            self.scorer.score(params, self.held_out[0].tokens, most_batches=1)

    def at_contexts(
        self, params: Params, contexts: Sequence[int], check_stop: Callable[[], None]
    ) -> dict[int, float | None] | None:
        """The loss at each context length, or None for one that the model cannot read."""
        if not self.held_out:
            return None
        losses: dict[int, float | None] = {}
        for context in contexts:
            try:
                window_sizes(self.model.config, context, None)
            except InputError as refusal:
                log.warning(f"Not validated: {refusal}")
                losses[context] = None
                continue
            scorer = Scorer(self.model, self.scorer.tokenizer, context)
            try:
                score, _ = self._scores(scorer, params, check_stop)
                losses[context] = score.loss
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                log.warning(f"Not validated: context {context:,} does not fit in memory.")
                losses[context] = None
                continue
            log.info(f"At context {context:,}: val loss {losses[context]:.4f}")
        return losses or None

    def check_readable(self) -> None:
        """Read all the held-out tokens on the host, so that any read error is raised here."""
        for source in self.held_out:
            if isinstance(source.tokens, TokenStream):
                for _ in source.tokens.blocks():
                    pass

    def _scores(
        self, scorer: Scorer, params: Params, check_stop: Callable[[], None]
    ) -> tuple[Score, list[Score]]:
        """The mixture's score, and each source's."""
        scores = [
            scorer.score(params, s.tokens, report=lambda _: check_stop()) for s in self.held_out
        ]
        return Score.mixed(scores, [source.weight for source in self.held_out]), scores


def sample(model: Transformer, tokenizer: Tokenizer, params: Params, tokens: int = 200) -> str:
    kernels = replace(model.kernels, runs_once=True, float8=False)
    programs = Programs(model.clone(kernels=kernels), tokenizer, params)
    prompt = tokenizer.encode("\n")[-1:]
    job = Job(tokenizer, model.config, prompt, replace(SAMPLE, max_tokens=tokens))
    return next(Engine(programs).in_order([job])).completion().text
