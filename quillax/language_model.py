"""A trained model, ready to score and generate text."""

import codecs
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from quillax import sharding
from quillax.batch import Tokens
from quillax.config import DataConfig, Precision, TrainConfig
from quillax.console import progress
from quillax.data.corpus import open_tokens
from quillax.errors import InputError
from quillax.evaluate.perplexity import Score, Scorer, window_sizes
from quillax.files import PathLike
from quillax.generate.engine import Engine, Request, check_prompt
from quillax.generate.options import Completion, Sampling
from quillax.model import Kernels, Params, Transformer
from quillax.model.kernels import set_up
from quillax.model.kernels.hardware import Device
from quillax.model.weights import abstract_params, for_inference
from quillax.saved.checkpoints import Checkpoints
from quillax.saved.run_folder import RunFolder

STREAM_BURST = 4


def load(model: PathLike, precision: Precision | None = None) -> "LanguageModel":
    """The newest checkpoint of a run, on one device. It needs no data and no network."""
    loaded = LanguageModel(model, precision)
    _ = loaded.params
    return loaded


class LanguageModel:
    """Made directly, it reads its weights on first use, so a bad request fails before any work."""

    def __init__(self, location: PathLike, precision: Precision | None = None) -> None:
        set_up()
        precision = TrainConfig(precision=precision).precision
        self._folder, self._mesh = RunFolder(location), sharding.make_mesh()
        run = self._folder.read()
        self.config, self.tokenizer = run.config, run.tokenizer
        self.model = Transformer.sized(
            run.config.model,
            run.tokenizer.vocab_size,
            Kernels.tuned(run.config.model, self._mesh, Device.at_hand(), precision),
        )
        self._engine = Engine(self.model, self.tokenizer)
        self._scorer = functools.cache(functools.partial(Scorer, self.model, self.tokenizer))
        self._logits = self.model.kernels.jit(self._forward)

    @functools.cached_property
    def params(self) -> Params:
        """The weights, as `model.forward` takes them."""
        like = {"params": abstract_params(self.model, self._mesh)}
        self._folder.require_step(None)
        restored = Checkpoints(self._folder).restore(like)
        assert restored is not None
        return for_inference(self.model, restored[1]["params"])

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """The next token's logits after each of `ids`: float32, [len(ids), vocabulary]."""
        check_prompt(ids, self.config.model.context)
        given, size = np.asarray(ids), self.model.vocab_size
        if len(given) and not (
            given.ndim == 1 and given.dtype.kind in "iu" and 0 <= given.min() <= given.max() < size
        ):
            raise InputError(f"Token ids must be a list of whole numbers from 0 to {size - 1:,}.")
        # Lengths are rounded up, so that few programs are compiled.
        length = min(self.config.model.context, max(16, 1 << (len(given) - 1).bit_length()))
        padded = np.pad(given, (0, length - len(given))).astype(np.int32)
        return np.array(self._logits(self.params, padded))[: len(given)]

    def generate(self, prompts: str | Sequence[str], **options: Any) -> list[Completion]:
        """`n` completions for each prompt, in order. The options are those of `Sampling`."""
        return list(self.completions(prompts, **options))

    def completions(self, prompts: str | Sequence[str], **options: Any) -> Iterator[Completion]:
        """As `generate`, but each completion comes as soon as those before it have."""
        requests = self._requests([prompts] if isinstance(prompts, str) else prompts, options)
        made: list[list[int]] = [[] for _ in requests]
        finished, turn = {}, 0
        for number, token_ids, reason in self._engine.run(self.params, requests):
            made[number] += token_ids
            if reason:
                finished[number] = Completion(
                    self.tokenizer.decode(made[number]), made[number], reason
                )
            while turn in finished:
                yield finished.pop(turn)
                turn += 1

    def stream(self, prompt: str, **options: Any) -> Iterator[str]:
        """One completion's text as it is made, in pieces that never split a character."""
        requests = self._requests([prompt], options)
        if len(requests) > 1:
            raise InputError("stream makes one completion. For n above 1, use generate.")
        updates = self._engine.run(self.params, requests, burst=STREAM_BURST)
        pieces = (self.tokenizer.decode_bytes(update.token_ids) for update in updates)
        return codecs.iterdecode(pieces, "utf-8", errors="replace")

    def evaluate(
        self,
        data: PathLike | Sequence[PathLike],
        context: int | None = None,
        stride: int | None = None,
        *,
        text_key: str = DataConfig.text_key,
        encoding: str = DataConfig.encoding,
    ) -> Score:
        """Score each token at these paths once, in windows that advance by `stride`."""
        context, stride = window_sizes(self.config.model, context, stride)
        reading = DataConfig.from_keys({"paths": data, "text_key": text_key, "encoding": encoding})
        tokens = open_tokens(reading.paths, reading, self.tokenizer)
        with progress("scoring", len(tokens)) as report:
            return self._scorer(context).score(self.params, tokens.blocks(), stride, report)

    def _forward(self, params: Params, ids: jax.Array) -> jax.Array:
        return self.model.logits(params, self.model.forward(params, Tokens(ids[None]))[0])[0]

    def _requests(self, prompts: Sequence[str], options: dict[str, Any]) -> list[Request]:
        # None means the default, as it does in OpenAI's API.
        sampling = Sampling.from_keys({key: v for key, v in options.items() if v is not None})
        requests = []
        for number, prompt in enumerate(prompts, 1):
            name = f"Prompt {number:,}" if len(prompts) > 1 else "The prompt"
            if not isinstance(prompt, str):
                raise InputError(f"{name} must be text, not {type(prompt).__name__}.")
            ids = self.tokenizer.encode(prompt)
            check_prompt(ids, self.config.model.context, name)
            requests += [Request(ids, sampling, index) for index in range(sampling.n)]
        return requests
