"""Tokenizing a group of files into parts, and many groups at once."""

import functools
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

import numpy as np
from upath import UPath

from quillax.common.console import progress
from quillax.common.files import shown
from quillax.common.records import read_record
from quillax.config import DataConfig
from quillax.data.reading.documents import Advance, Piece, read_pieces
from quillax.data.reading.formats import SourceFile
from quillax.data.storage.store import PARTS_FOLDER, PartRecord, PartWriter
from quillax.tokenizers import markers
from quillax.tokenizers.bulk_encoder import BulkEncoder
from quillax.tokenizers.tokenizer import Tokenizer

# A part ends at the first document border past either limit. A kill loses at most one.
PART_BYTES = 2**28
PART_DOCUMENTS = 2**19
BATCH_BYTES = 2**22
BATCH_PIECES = 2**15

# Below this, starting workers takes longer than the work.
FEWEST_BYTES_FOR_WORKERS = 2**26

Encoder = Callable[[list[bytes], list[bool]], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Unit:
    folder: UPath
    name: str
    files: list[SourceFile]
    config: DataConfig
    tokenizer: Tokenizer

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def parts(self) -> list[PartRecord]:
        """Those that are written."""
        paths = (self.folder / PARTS_FOLDER / f"{self.name}-{n}.json" for n in itertools.count())
        return [
            read_record(path, PartRecord)
            for path in itertools.takewhile(lambda p: p.exists(), paths)
        ]

    def is_done(self) -> bool:
        return any(part.ends_unit for part in self.parts())

    def tokenize(self, advance: Advance = lambda _: None, *, threads: bool) -> None:
        """Write the parts that are missing."""
        encoder: Encoder = BulkEncoder(self.tokenizer, threads=threads)
        if self.config.special_tokens == "parse":
            encoder = functools.partial(markers.parsed_ids, self.tokenizer)
        written, pieces = self.parts(), self._pieces(advance)
        piece = _first_after(pieces, sum(p.documents + p.empty_documents for p in written))
        for number in itertools.count(len(written)):
            writer = PartWriter(self.folder, f"{self.name}-{number}", self.tokenizer)
            with writer, ThreadPoolExecutor(1) as background:
                piece = _fill(
                    writer, itertools.chain([piece] if piece else [], pieces), encoder, background
                )
                writer.finish(ends_unit=piece is None)
            if piece is None:
                return

    def _pieces(self, advance: Advance) -> Iterator[Piece]:
        for file in self.files:
            pieces = read_pieces(file, self.config, advance)
            if self.config.special_tokens is None:
                pieces = markers.refusing_rendered_chats(
                    pieces, shown(file.location), self.tokenizer
                )
            yield from pieces


def _first_after(pieces: Iterator[Piece], documents: int) -> Piece | None:
    """Skip this many documents, and return the first piece of the next."""
    firsts = ((text, begins) for text, begins in pieces if begins)
    return next(itertools.islice(firsts, documents, None), None)


def _fill(
    writer: PartWriter,
    pieces: Iterator[Piece],
    encoder: Encoder,
    background: ThreadPoolExecutor,
) -> Piece | None:
    """Write pieces until the part is full, and return the first that was left out."""

    def write(batch: list[Piece]) -> None:
        texts, begins = [text for text, _ in batch], [first for _, first in batch]
        writer.write(texts, begins, *encoder(texts, begins))

    batch: list[Piece] = []
    size = sent = documents = 0
    left_out, pending = None, background.submit(lambda: None)
    for piece in pieces:
        text, begins = piece
        if begins and (size >= PART_BYTES or documents >= PART_DOCUMENTS):
            left_out = piece
            break
        if not text:
            if begins:
                writer.part.empty_documents += 1
            continue
        batch.append(piece)
        size += len(text)
        if begins:
            documents += 1
        if size - sent >= BATCH_BYTES or len(batch) >= BATCH_PIECES:
            pending.result()  # One batch is encoded while the next is read.
            pending = background.submit(write, batch)
            batch, sent = [], size
    pending.result()
    if batch:
        write(batch)
    return left_out


def tokenize_units(units: list[Unit]) -> None:
    """Finish these units: side by side in processes, or in turn with a threaded encoder."""
    units = [unit for unit in {unit.name: unit for unit in units}.values() if not unit.is_done()]
    total, done = sum(unit.size for unit in units), 0
    with progress("tokenizing", max(1, total)) as report:

        def advance(size: int) -> None:
            nonlocal done
            done += size
            report(done, f"{done / 1e6:,.0f} MB")

        if len(units) > 1 and total >= FEWEST_BYTES_FOR_WORKERS:
            for unit in _in_workers(units):
                advance(unit.size)
        else:
            for unit in units:
                unit.tokenize(advance, threads=True)


def _in_workers(units: list[Unit]) -> Iterator[Unit]:
    # Unlike multiprocessing, loky neither forks JAX's threads nor runs the user's script again.
    import loky

    cores = loky.cpu_count()
    pool = loky.ProcessPoolExecutor(
        min(cores, len(units)), initializer=_follow_parent, initargs=(os.getpid(),)
    )
    try:
        jobs = {pool.submit(unit.tokenize, threads=len(units) < cores): unit for unit in units}
        for job in as_completed(jobs):
            job.result()
            yield jobs[job]
    finally:
        pool.shutdown(kill_workers=True)


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end when it does, even if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
