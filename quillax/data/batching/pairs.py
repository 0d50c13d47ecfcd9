"""Sources with their targets, for an encoder-decoder: reading them, and packing them in rows."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from quillax.batch import UNSCORED, Batch
from quillax.common.cells import UnreadFields, as_text, is_blank
from quillax.common.console import log
from quillax.common.files import shown
from quillax.config import DataConfig
from quillax.data.batching.packing import PackedRows, isolated, packed, round_length
from quillax.data.reading.documents import PAIR_KEYS, is_pair, read_lines, read_rows
from quillax.data.reading.formats import SourceFile
from quillax.data.storage.preparation import text_files
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import Tokenizer

SHORTEST_ROW = 64

Pair = list[np.ndarray]
"""The ids of a source and of its target."""


def read_pairs(
    files: Sequence[SourceFile], config: DataConfig, unread: UnreadFields | None = None
) -> Iterator[tuple[str, str]]:
    """From records, or from files of lines whose targets `config` names."""
    aligned = [*zip(config.paths, config.targets, strict=False)]
    if config.validation_targets:
        aligned.append((str(config.validation), config.validation_targets))
    targets = {_one_file(source).location: _one_file(target) for source, target in aligned}
    for file in files:
        if file.location in targets:
            yield from _aligned(file, targets[file.location], config)
            continue
        if not file.has_records:
            raise InputError(
                f"{shown(file.location)} is plain text, and an encoder-decoder needs pairs. Name "
                "the file of its lines' targets with --data.targets or --data.validation-targets, "
                'or give JSONL with "source" and "target".'
            )
        for place, record in read_rows(file, config):
            if isinstance(record, dict):
                others = (key for key in record if key not in PAIR_KEYS)
                if unread:
                    unread.add(key for key in others if not is_blank(record[key]))
                record = {key: as_text(value) for key, value in record.items()}
            if not is_pair(record):
                raise InputError(
                    f'{place}: expected text in "source" and "target", but found {record!r:.120}.'
                )
            yield record["source"], record["target"]


def _one_file(path: str) -> SourceFile:
    if len(files := text_files([path])) != 1:
        raise InputError(f"{shown(path)} is {len(files):,} files. Name aligned files one by one.")
    return files[0]


def _aligned(sources: SourceFile, targets: SourceFile, config: DataConfig) -> list[tuple[str, str]]:
    sides = [[line.strip() for line in read_lines(file, config)] for file in (sources, targets)]
    counts = [max((n for n, line in enumerate(side, 1) if line), default=0) for side in sides]
    # Editors add and drop blank lines at the end.
    if max(counts) > min(map(len, sides)):
        raise InputError(
            f"{shown(sources.location)} has {counts[0]:,} lines, but {shown(targets.location)} has "
            f"{counts[1]:,}. Each line needs its partner."
        )
    return list(itertools.islice(zip(*sides, strict=False), max(counts)))


class PairReader:
    """Tokenizes pairs. Each side follows an end-of-text token, and must then fit in `limit`."""

    def __init__(self, tokenizer: Tokenizer, config: DataConfig, limit: int) -> None:
        self.tokenizer = tokenizer.also_stopping_at(tokenizer.end_of_text)
        self.config, self.limit, self._longest = config, limit, 0
        self._unread = UnreadFields()

    @property
    def row_length(self) -> int:
        return round_length(self._longest + 1, self.limit, SHORTEST_ROW)

    def read(self, name: str, files: Sequence[SourceFile]) -> list[Pair]:
        pairs, long, empty = [], 0, 0
        for texts in read_pairs(files, self.config, self._unread):
            pair = [np.array(self.tokenizer.encode(text), np.int32) for text in texts]
            if not all(text.strip() for text in texts):
                empty += 1
            elif (length := max(map(len, pair))) >= self.limit:
                long += 1
            else:
                pairs.append(pair)
                self._longest = max(self._longest, length)
        dropped = (
            f"{long:,} dropped as over {self.limit - 1:,} tokens, {empty:,} with an empty side"
        )
        if not pairs:
            raise InputError(f"{name} has no pair to use: {dropped}.")
        log.info(f"{name}: {len(pairs):,} pairs; {dropped}")
        self._unread.report(name)
        return pairs

    def pack(self, pairs: Sequence[Pair], length: int) -> PackedRows:
        return PackedPairs(pairs, length, self.tokenizer.end_of_text)


class PackedPairs(PackedRows):
    """Each row is the sources and then the targets. A side's end token begins the next."""

    EMPTY = UNSCORED

    def __init__(self, pairs: Sequence[Pair], length: int, end_of_text: int) -> None:
        layout = packed([max(map(len, pair)) + 1 for pair in pairs], length)
        sides = np.full((len(layout), 2, length + 1), self.EMPTY, np.int32)
        sides[:, :, 0], end = end_of_text, np.array([end_of_text])
        for row, numbers in zip(sides, layout, strict=True):
            for side in range(2):
                ids = np.concatenate([part for n in numbers for part in (pairs[n][side], end)])
                row[side, 1 : len(ids) + 1] = ids
        self.length, self.end_of_text = length, end_of_text
        self.rows = sides.reshape(len(layout), -1)
        self.targets = int(np.sum(sides[:, 1, 1:] != UNSCORED))

    def batch(self, rows: np.ndarray) -> Batch:
        sources, targets = np.split(rows, 2, axis=1)
        source, tokens = (
            isolated(np.maximum(0, side[:, :-1]), side[:, :-1] == self.end_of_text)
            for side in (sources, targets)
        )
        return Batch(tokens._replace(source=source), targets[:, 1:])
