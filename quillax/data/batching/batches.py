"""Training batches. Each is a pure function of the data, the seed and the step."""

import numpy as np

from quillax.batch import Batch, Tokens
from quillax.config import Config
from quillax.data.batching.masking import masked
from quillax.data.batching.packing import PackedRows, isolated
from quillax.data.batching.position import Position, batch_number
from quillax.data.batching.shuffle import interleaved, permuted
from quillax.data.batching.unread import FirstEpoch, epoch_keys
from quillax.data.corpus import Corpus
from quillax.data.storage.token_files import check_ids
from quillax.errors import InputError

# Small batches are read several at a time, or NumPy's fixed costs would show beside the step.
_TOKENS_READ_AT_ONCE = 2**16


class Batches:
    """Each source is a ring of tokens, cut into windows that are shuffled anew each epoch.

    The last window runs on into the first, so no token is dropped, and the cuts move from epoch
    to epoch. A host that holds only some `rows` of a batch reads only those. Chats and
    pairs come already packed, so their rows are shuffled but never cut.
    """

    def __init__(
        self,
        corpus: Corpus,
        config: Config,
        start: Position = Position(),  # noqa: B008
        rows: np.ndarray | None = None,
    ) -> None:
        self.config, self.start = config, start
        self.corpus, self.context = corpus, config.row_length
        self.size, self.seed = config.train.batch_size, config.train.seed
        first = corpus.sources[0].tokens
        self._packed = first if isinstance(first, PackedRows) else None
        self.is_packed = self._packed is not None
        self.isolate = config.data.isolate_documents or self.is_packed
        for source in corpus.sources:
            if len(source.tokens) <= self.context and not self.is_packed:
                raise InputError(
                    f"{source.name} has {len(source.tokens):,} tokens to train on, and context "
                    f"{self.context:,} needs at least {self.context + 1:,}. "
                    "Add text, or lower --model.context."
                )
        self._steps_at_once = max(1, _TOKENS_READ_AT_ONCE // (self.size * self.context))
        self.rows = np.arange(self.size) if rows is None else rows
        self._last_read: dict[int, np.ndarray] = {}
        self._first_epochs = {
            fingerprint: FirstEpoch(
                fingerprint, len(source.tokens), self.context, self.seed, start.earlier[fingerprint]
            )
            for source, fingerprint in zip(corpus.sources, corpus.fingerprints, strict=True)
            if fingerprint in start.earlier
        }

    def at(self, step: int) -> Batch:
        """The batch of a step, counted from 1."""
        group, offset = divmod(self._batches_before(step), self._steps_at_once)
        if group not in self._last_read:
            self._last_read = {group: self._read_group(group)}
        windows, tokenizer = self._last_read[group][offset], self.corpus.tokenizer
        if self._packed is not None:
            return self._packed.batch(windows)
        ids = windows[:, :-1]
        tokens = isolated(ids, ids == tokenizer.end_of_text) if self.isolate else Tokens(ids)
        if self.config.model.is_causal:
            return Batch(tokens, windows[:, 1:])
        before = batch_number(step, self.config.train.skipped_ranges) * self.size
        return masked(tokens, tokenizer, before + self.rows, self.seed)

    def sources(self, step: int) -> np.ndarray:
        """The number of the source that each row comes from."""
        group, offset = divmod(self._batches_before(step), self._steps_at_once)
        return self._places(group)[0, offset]

    def epochs(self, step: int) -> list[float]:
        """How many times each source has been read after a step."""
        read = self.start.after(step, self.config, self.corpus.fingerprints).examples
        pairs = zip(self.corpus.sources, self.corpus.fingerprints, strict=True)
        return [
            read[fingerprint] / self._windows(len(source.tokens)) for source, fingerprint in pairs
        ]

    def _batches_before(self, step: int) -> int:
        count = batch_number(step, self.config.train.skipped_ranges) - 1 - self.start.batches
        if count < 0:
            raise InputError(f"Step {step} came before this run branched. Ask its parent.")
        return count

    def _windows(self, tokens: int) -> int:
        return -(-tokens // self.context)

    def _read_group(self, group: int) -> np.ndarray:
        sources, starts = self._places(group)
        size = self.context + 1 if self._packed is None else self._packed.rows.shape[1]
        windows = np.empty((*starts.shape, size), np.int32)
        for number, source in enumerate(self.corpus.sources):
            if (own := sources == number).any():
                windows[own] = found = source.tokens.windows(starts[own], size)
                if not self.is_packed:
                    check_ids(found, self.corpus.tokenizer, source.name)
        return windows

    def _places(self, group: int) -> np.ndarray:
        """Each example's source, and where it starts there: [2, steps, rows]."""
        count = self._steps_at_once * self.size
        places, sources = np.empty((2, count), np.int64), self.corpus.sources
        by_source = interleaved(
            group * count + np.arange(count), [source.weight for source in sources]
        )
        for number, (rows, indices) in enumerate(by_source):
            windows = self._windows(len(sources[number].tokens))
            fingerprint = self.corpus.fingerprints[number]
            epochs, indices = np.divmod(self.start.examples.get(fingerprint, 0) + indices, windows)
            keys = epoch_keys(self.seed, fingerprint, epochs)
            chosen = permuted(indices, windows, keys)
            if fingerprint in self._first_epochs:
                chosen[epochs == 0] = self._first_epochs[fingerprint].windows(indices[epochs == 0])
            shifts = np.where(epochs > 0, (keys % self.context).astype(np.int64), 0)
            places[0, rows] = number
            places[1, rows] = chosen * self.context + shifts
        return places.reshape(2, -1, self.size)[:, :, self.rows]
