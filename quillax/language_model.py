"""A model, ready to score and generate text."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from quillax.batch import Tokens
from quillax.chat import chat_template
from quillax.chat.chat_template import Message
from quillax.common.console import progress
from quillax.common.files import PathLike, as_path
from quillax.common.plugins import Allowed
from quillax.config import DataConfig, InferencePrecision
from quillax.data.packed_corpus import open_for_scoring
from quillax.errors import InputError
from quillax.evaluate import tasks
from quillax.evaluate.bleu import Bleu, bleu
from quillax.evaluate.carrying import score_with_cache
from quillax.evaluate.embeddings import embed_texts
from quillax.evaluate.likelihood import Likelihood, LikelihoodScorer
from quillax.evaluate.options import BleuOptions, TaskOptions
from quillax.evaluate.perplexity import Score, Scorer, window_sizes
from quillax.evaluate.predictions import Candidate, encode_with_masks, padded_row, top_candidates
from quillax.evaluate.task_files import read_questions
from quillax.generate import beams
from quillax.generate.engine import Engine
from quillax.generate.job import Job, Update, check_prompt
from quillax.generate.options import Completion, Sampling
from quillax.generate.programs import Programs
from quillax.generate.text_stream import ChatPrompt
from quillax.interop.generation_config import sampling_for
from quillax.interop.stored import open_model
from quillax.model import Params
from quillax.model.inference import for_inference, inference_kernels
from quillax.model.kernels.runtime import enable_compile_cache
from quillax.tokenizers.imported_tokenizer import hub_metadata, without_generation_config
from quillax.tokenizers.tokenizer import MASK

Prompt = str | Sequence[int]


def load(
    model: PathLike,
    precision: InferencePrecision | None = None,
    tensor: int | None = None,
    allow_plugin: Allowed = (),
    *,
    generation_config: bool = True,
) -> "LanguageModel":
    """A run's newest checkpoint, a Hugging Face folder, or `hf:OWNER/NAME`.

    `tensor` is the tensor-parallel size: by default, the fewest devices that hold the model. A
    run's plug-in block is imported only if `allow_plugin` names it. Without `generation_config`,
    a Hugging Face model's own generation settings are ignored.
    """
    loaded = LanguageModel(
        model, precision, tensor, allow_plugin, generation_config=generation_config
    )
    _ = loaded.params
    return loaded


class LanguageModel:
    """Unlike `load`, this reads the weights on first use, so a bad request fails before that."""

    def __init__(
        self,
        location: PathLike,
        precision: InferencePrecision | None = None,
        tensor: int | None = None,
        allow_plugin: Allowed = (),
        *,
        generation_config: bool = True,
    ) -> None:
        enable_compile_cache()
        self._stored = stored = open_model(location, allow_plugin=allow_plugin)
        self.config, self.tokenizer = stored.config, stored.tokenizer
        if not generation_config:
            self.tokenizer = without_generation_config(self.tokenizer)
        self.name = (
            str(location).removeprefix("hf:")
            if str(location).startswith("hf:")
            else as_path(location).resolve().name
        )
        self._model_config = stored.config.model
        self.context = stored.config.model.context
        self.model = stored.model(inference_kernels(stored.model(), precision, tensor))
        self._scorer_for = functools.cache(functools.partial(Scorer, self.model, self.tokenizer))
        self._likelihoods = LikelihoodScorer(self.model)
        self._logits = self.model.kernels.jit(self._forward)

    @functools.cached_property
    def params(self) -> Params:
        """The weights, as `model.forward` takes them."""
        mesh = self.model.kernels.mesh
        assert isinstance(mesh, jax.sharding.Mesh)
        return for_inference(self.model, self._stored.pieces(mesh))

    @functools.cached_property
    def engine(self) -> Engine:
        self._model_config.require("Generation", "decoder", "encoder-decoder")
        return Engine(Programs(self.model, self.tokenizer, self.params))

    @property
    def identity(self) -> str:
        """Differs between models that may compute differently."""
        return f"{self._stored.identity} {self.model.kernels.precision}"

    def logits(self, ids: Sequence[int], source: Sequence[int] | None = None) -> np.ndarray:
        """The next token's logits after each of `ids`: float32, [len(ids), vocabulary].

        An encoder gives each token's own. An encoder-decoder needs the `source`'s ids too.
        """
        ids = self.prompt_ids(list(ids), limited=False)
        if self._model_config.has_source != (source is not None):
            raise InputError("logits takes a source for an encoder-decoder, and for no other.")
        if source is not None:
            source = self.prompt_ids(list(source), limited=False)
        tokens = padded_row(self._model_config, ids, source)
        return np.array(self._logits(self.params, tokens))[: len(ids)]

    def next_tokens(self, prompt: Prompt, top: int = 10, temperature: float = 1) -> list[Candidate]:
        """The `top` likeliest tokens after a prompt, with the probabilities that sampling uses."""
        self._model_config.require("A next token", "decoder")
        ids = self.prompt_ids(prompt) or [self.tokenizer.end_of_text]
        return top_candidates(self.tokenizer, self.logits(ids)[-1], top, temperature)

    def fill(self, text: str, top: int = 5, mask: str = MASK) -> list[list[Candidate]]:
        """An encoder's `top` likeliest tokens for each `mask` in the text."""
        self._model_config.require("fill", "encoder")
        ids = encode_with_masks(self.tokenizer, text, mask)
        logits = self.logits(ids)[np.equal(ids, self.tokenizer.mask_id)]
        return [top_candidates(self.tokenizer, each, top) for each in logits]

    def embed(self, texts: str | Iterable[Prompt]) -> np.ndarray:
        """The mean of each text's final hidden states, at unit length: [texts, width]."""
        self._model_config.require("embed", "encoder", "decoder")
        given = enumerate([texts] if isinstance(texts, str) else texts, 1)
        ids = [self.prompt_ids(text, f"Text {n:,}", limited=False) for n, text in given]
        return embed_texts(self.model, self.params, ids)

    def generate(self, prompts: str | Iterable[Prompt], **options: Any) -> list[Completion]:
        """`n` completions for each prompt, in order. The options are those of `Sampling`."""
        return list(self.completions(prompts, **options))

    def completions(self, prompts: str | Iterable[Prompt], **options: Any) -> Iterator[Completion]:
        """As `generate`, but each comes as soon as it can. An iterator is read as it is needed."""
        sampling = self.sampling(options)
        if isinstance(prompts, str):
            prompts = [prompts]
        is_one = isinstance(prompts, Sequence) and len(prompts) == 1
        requests = (
            (self.prompt_ids(prompt, "The prompt" if is_one else f"Prompt {number:,}"), sampling)
            for number, prompt in enumerate(prompts, 1)
        )
        return self.complete(list(requests) if isinstance(prompts, Sequence) else requests)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[Completion]:
        """The assistant's `n` replies to messages in OpenAI's layout."""
        ids = self.chat_ids(messages, chat_template_kwargs=chat_template_kwargs)
        return self.generate([ids], **options)

    def stream(
        self,
        prompt: str | Sequence[Message],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """The text that follows a prompt or a conversation, in pieces of whole characters."""
        if (sampling := self.sampling(options)).n > 1 or sampling.beams:
            raise InputError("stream samples one completion. For n or beams, use generate.")
        if not isinstance(prompt, str):
            ids = self.chat_ids(prompt, chat_template_kwargs=chat_template_kwargs)
        elif chat_template_kwargs:
            raise InputError("chat_template_kwargs is for a conversation, and this prompt is text.")
        else:
            ids = self.prompt_ids(prompt)
        return self._streamed(ids, sampling)

    def complete(self, requests: Iterable[tuple[list[int], Sampling]]) -> Iterator[Completion]:
        """Completions of `prompt_ids`, in order, each with its own settings."""
        for uses_beams, group in itertools.groupby(
            requests, lambda request: bool(request[1].beams)
        ):
            if uses_beams:
                jobs = (Job(self.tokenizer, self._model_config, *request) for request in group)
                yield from beams.search(self.engine.programs, jobs)
                continue
            jobs = (
                Job(self.tokenizer, self._model_config, ids, sampling, index)
                for ids, sampling in group
                for index in range(sampling.n)
            )
            yield from (job.completion() for job in self.engine.in_order(jobs))

    def sampling(self, options: Mapping[str, Any]) -> Sampling:
        """The options over the model's own defaults. None is the default, as in OpenAI's API."""
        given = {key: value for key, value in options.items() if value is not None}
        return sampling_for(self.tokenizer, given)

    def prompt_ids(
        self, prompt: Prompt, name: str = "The prompt", *, limited: bool = True
    ) -> list[int]:
        """Text gets any start and end tokens that the tokenizer adds. Ids are only checked.

        If `limited`, a prompt that exceeds the context is refused.
        """
        size = self.model.vocab_size
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt)
            if self._model_config.architecture == "decoder":
                ids = [*self.tokenizer.usage.start_ids, *ids, *hub_metadata(self.tokenizer).end_ids]
        elif isinstance(prompt, list | tuple | np.ndarray) and all(_is_id(x, size) for x in prompt):
            ids = prompt if isinstance(prompt, ChatPrompt) else list(map(int, prompt))
        else:
            raise InputError(f"{name} must be text, or a list of token ids from 0 to {size - 1:,}.")
        if limited:
            check_prompt(ids, self._model_config, name)
        return ids

    def chat_ids(
        self,
        messages: Sequence[Message],
        *,
        limited: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn. The template gets `chat_template_kwargs`."""
        self._model_config.require("A chat", "decoder")
        ids = chat_template.chat_ids(
            self.tokenizer, chat_template.checked_messages(messages), variables=chat_template_kwargs
        )
        if limited:
            check_prompt(ids, self._model_config, "The conversation")
        return ChatPrompt(ids)

    def evaluate(
        self,
        data: PathLike | Sequence[PathLike],
        context: int | None = None,
        stride: int | None = None,
        *,
        carry: bool = False,
        text_key: str = DataConfig.text_key,
        encoding: str = DataConfig.encoding,
        targets: PathLike | Sequence[PathLike] = (),
        special_tokens: str | None = DataConfig.special_tokens,
    ) -> Score:
        """Score each token once, in windows that advance by `stride`; of chats, the replies.

        With `carry` there are no windows: every token attends to the `context` before it.
        """
        if carry and stride is not None:
            raise InputError("carry gives every token a full context, so it takes no stride.")
        context, stride = window_sizes(self._model_config, context, stride)
        keys = {"paths": data, "text_key": text_key, "encoding": encoding, "targets": targets}
        data_config = DataConfig.from_keys(keys | {"special_tokens": special_tokens})
        tokens, context = open_for_scoring(data_config, self._model_config, self.tokenizer, context)
        with progress("scoring", getattr(tokens, "targets", len(tokens))) as report:
            if carry:
                return score_with_cache(
                    self.model, self.tokenizer, self.params, tokens, context, report
                )
            return self._scorer_for(context).score(
                self.params, tokens, min(stride, context), report
            )

    def evaluate_bleu(
        self,
        data: PathLike | Sequence[PathLike],
        *,
        encoding: str = DataConfig.encoding,
        targets: PathLike | Sequence[PathLike] = (),
        **options: Any,
    ) -> Bleu:
        """How near the outputs are to pairs' targets. The options are those of `BleuOptions`."""
        self._model_config.require("BLEU", "encoder-decoder")
        data_config = DataConfig.from_keys(
            {"paths": data, "encoding": encoding, "targets": targets}
        )
        return bleu(self.completions, data_config, BleuOptions.from_keys(options), self.context)

    def evaluate_task(self, task: PathLike, **options: Any) -> tasks.TaskScore:
        """Accuracy on a file of questions. The options are those of `TaskOptions`."""
        task_options, questions = TaskOptions.from_keys(options), read_questions(task)
        pool = read_questions(task_options.shots_from) if task_options.shots_from else questions
        return tasks.score_task(tasks.with_shots(questions, pool, task_options), self.likelihoods)

    def likelihoods(self, pairs: Sequence[tuple[Prompt, Prompt]]) -> list[Likelihood]:
        """Each continuation's log-probability after its prompt, and whether it is greedy."""
        self._model_config.require("Scoring an ending", "decoder")
        encoded = [self._encoded_pair(prompt, ending) for prompt, ending in pairs]
        with progress("scoring", max(1, len(pairs))) as report:
            return self._likelihoods(self.params, encoded, report)

    def _encoded_pair(self, prompt: Prompt, ending: Prompt) -> tuple[list[int], list[int]]:
        tokenizer = self.tokenizer
        if isinstance(prompt, str) and isinstance(ending, str):
            return tasks.encoded_pair(tokenizer, prompt, ending)
        if isinstance(prompt, str):
            prompt = [*tokenizer.usage.start_ids, *tokenizer.encode(prompt)]
        if isinstance(ending, str):
            ending = tokenizer.encode(ending, continues=True)
        beginning = self.prompt_ids(prompt, limited=False) or [tokenizer.end_of_text]
        return beginning, self.prompt_ids(ending, "The ending", limited=False)

    def _streamed(self, ids: list[int], sampling: Sampling) -> Iterator[str]:
        updates = collections.deque[Update]()
        job = Job(self.tokenizer, self._model_config, ids, sampling, listener=updates.append)
        self.engine.waiting.append(job)
        try:
            while True:
                while not updates:
                    self.engine.step()
                if (update := updates.popleft()).text:
                    yield update.text
                if update.finish_reason:
                    return
        finally:
            job.is_cancelled = True

    def _forward(self, params: Params, tokens: Tokens) -> jax.Array:
        return self.model.logits(params, self.model.forward(params, tokens)[0])[0]


def _is_id(value: Any, size: int) -> bool:
    is_array = isinstance(value, np.generic | jax.Array) and value.ndim == 0
    is_integer = type(value) is int or (is_array and value.dtype.kind in "iu")
    return is_integer and 0 <= value < size
