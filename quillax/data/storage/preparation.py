"""Tokenizing files into a prepared folder: on all cores, resumably, and split over jobs.

The sorted files are grouped into units. A unit's output depends on nothing else, so any process
on any machine can make it, and whoever sees every unit finished writes the manifest.
"""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from upath import UPath

from quillax.common.console import log
from quillax.common.files import DATA_MARKER, PathLike, as_path, claim_folder, shown, writing
from quillax.common.records import mark_folder, read_record, write_record
from quillax.config import DataConfig
from quillax.data.reading.formats import SourceFile, first_release_kind
from quillax.data.reading.sources import Found, apart_from, current_rules, find
from quillax.data.storage import store, token_cache
from quillax.data.storage.store import MANIFEST_FILE, PARTS_FOLDER, Manifest, PartRecord, Store
from quillax.data.storage.units import Unit, tokenize_units
from quillax.errors import InputError
from quillax.tokenizers.tokenizer import VOCABULARY_FILE, Tokenizer
from quillax.tokenizers.vocabularies import load_tokenizer

UNIT_BYTES = 2**25
UNIT_FILES = 5000


@dataclass(frozen=True)
class Prepared:
    """What a folder holds so far. While any shard is unfinished, it has no fingerprint."""

    documents: int
    tokens: int
    fingerprint: str | None


def prepare(
    out: PathLike, config: DataConfig, *, shard_index: int = 0, num_shards: int = 1
) -> Prepared:
    """Tokenize `config.paths` into the folder `out`, or one shard's share of them."""
    if not 0 <= shard_index < num_shards:
        raise InputError(
            f"shard-index is {shard_index}, but must be from 0 to below num-shards ({num_shards})."
        )
    if config.weights or config.isolate_documents:
        raise InputError(
            "data.weights and data.isolate-documents belong to `train`. To mix sources, prepare "
            "each into its own folder."
        )
    folder, found = as_path(out), _only_text(find(config.paths))
    held_out = found.validation if config.validation is None else []
    if isinstance(config.validation, str):
        held_out = text_files([config.validation], held_out=True)
    tokenizer = load_tokenizer(config.tokenizer_name)
    claim_folder(folder, DATA_MARKER, "the prepared data")
    files = apart_from(found.documents, held_out)
    return _Job(folder, files, config, tokenizer, held_out).run(shard_index, num_shards)


def text_files(paths: Sequence[str], *, held_out: bool = False) -> list[SourceFile]:
    """The files of documents or records at these paths. See `find` for `held_out`."""
    return _only_text(find(paths, held_out=held_out)).documents


def _only_text(found: Found) -> Found:
    if tokenized := [*map(str, found.prepared), *(file.location for file in found.token_files)]:
        raise InputError(
            f"{shown(tokenized[0])} holds tokens, not text. `train` reads it as it is."
        )
    return found


def prepared_in_cache(files: list[SourceFile], config: DataConfig, tokenizer: Tokenizer) -> Store:
    """Tokenize once for all runs, until a file changes."""
    if current_rules() == 1:
        config = dataclasses.replace(config, special_tokens=config.special_tokens or "text")
    # The rules are part of the key, because the first ones read more files as plain text.
    key = _digest(files, config, tokenizer) + f"-{current_rules()}"
    config = dataclasses.replace(config, validation=None)

    def build(folder: Path, was_discarded: bool) -> None:
        if was_discarded:  # Each file is then replaced whole, so other runs can go on reading.
            for record in [folder / MANIFEST_FILE, *folder.glob(f"{PARTS_FOLDER}/*.json")]:
                record.unlink(missing_ok=True)
        _Job(as_path(folder), files, config, tokenizer).run()

    entry = token_cache.cached(key, files, build)
    try:
        return Store.open(as_path(entry.folder), entry)
    except InputError as error:
        log.info(f"Tokenizing again, as the cached tokens cannot be used: {error}")
        entry.discard()
    entry = token_cache.cached(key, files, build)
    return Store.open(as_path(entry.folder), entry)


def _digest(files: Sequence[SourceFile], config: DataConfig, tokenizer: Tokenizer) -> str:
    """Changes with anything that could change the tokens."""
    # Spelled as in the first release, so that the folders which it began or finished are known.
    names = ", ".join(map(_identity, files))
    settings = [config.text_key, config.encoding, tokenizer.fingerprint]
    if config.special_tokens:
        settings.append(config.special_tokens)
    inputs = f"({Manifest.VERSION}, [{names}], {', '.join(map(ascii, settings))})"
    return hashlib.sha256(inputs.encode()).hexdigest()[:24]


def _identity(file: SourceFile) -> str:
    name = f"SourceFile(location={file.location!a}, size={file.size}, version={file.version!a})"
    return name if file.kind == first_release_kind(file.location) else f"{name} {file.kind}"


@dataclass(frozen=True)
class _Job:
    folder: UPath
    files: list[SourceFile]
    config: DataConfig
    tokenizer: Tokenizer
    held_out: Sequence[SourceFile] = ()

    def run(self, shard_index: int = 0, num_shards: int = 1) -> Prepared:
        manifest = Manifest(
            Manifest.VERSION,
            inputs=_digest([*self.files, *self.held_out], self.config, self.tokenizer),
            tokenizer_fingerprint=self.tokenizer.fingerprint,
            token_type=store.token_type(self.tokenizer.vocab_size),
            validation=store.VALIDATION_FOLDER if self.held_out else self.config.validation,
            parts=[],
        )
        if (self.folder / MANIFEST_FILE).exists():
            return self._as_finished(manifest)
        with writing(self.folder):
            mark_folder(self.folder / DATA_MARKER)
            units = list(self._units())
            if self.held_out and shard_index == 0:  # Before unit 0, so also before the manifest.
                config = dataclasses.replace(self.config, validation=None)
                folder = self.folder / store.VALIDATION_FOLDER
                _Job(folder, list(self.held_out), config, self.tokenizer).run()
            tokenize_units(units[shard_index::num_shards])

            written = [unit.parts() for unit in units]
            manifest.parts = [part for parts in written for part in parts]
            finished = [parts for parts in written if parts and parts[-1].ends_unit]
            if waiting := len(units) - len(finished):
                log.info(f"This shard is done. {waiting:,} of {len(units):,} units await others.")
                return self._summary(manifest.parts, complete=False)
            self._publish(manifest)
        return self._summary(manifest.parts, complete=True)

    def _units(self) -> Iterator[Unit]:
        group: list[SourceFile] = []
        size = 0
        for number, file in enumerate(self.files, 1):
            group.append(file)
            size += file.size
            if size >= UNIT_BYTES or len(group) == UNIT_FILES or number == len(self.files):
                # Named by its inputs, so that mending one file redoes one unit.
                name = _digest(group, self.config, self.tokenizer)
                config = dataclasses.replace(self.config, paths=())
                yield Unit(self.folder, name, group, config, self.tokenizer)
                group, size = [], 0

    def _publish(self, manifest: Manifest) -> None:
        if not any(part.documents for part in manifest.parts):
            others = f", and nor do {len(self.files) - 1:,} more" if len(self.files) > 1 else ""
            raise InputError(
                f"{shown(self.files[0].location)} is empty: it holds no text{others}. "
                "Name a file with some."
            )
        if empty := sum(part.empty_documents for part in manifest.parts):
            log.info(f"Skipped {empty:,} empty files or records.")
        self.tokenizer.save(self.folder / VOCABULARY_FILE)
        names = {part.name for part in manifest.parts}
        for file in list((self.folder / PARTS_FOLDER).iterdir()):
            if file.stem not in names:  # Left by a kill, or made from a file that has changed.
                file.unlink(missing_ok=True)
        write_record(self.folder / MANIFEST_FILE, manifest)

    def _as_finished(self, wanted: Manifest) -> Prepared:
        found = read_record(self.folder / MANIFEST_FILE, Manifest)
        if (found.inputs, found.validation) != (wanted.inputs, wanted.validation):
            raise InputError(
                f"{self.folder} was prepared from other files or settings. "
                "Delete it, or name a new folder."
            )
        return self._summary(Store.open(self.folder).manifest.parts, complete=True)

    def _summary(self, parts: list[PartRecord], *, complete: bool) -> Prepared:
        checksums = [(part.tokens, part.checksum) for part in parts]
        return Prepared(
            documents=sum(part.documents for part in parts),
            tokens=sum(part.tokens for part in parts),
            fingerprint=store.fingerprint(self.tokenizer, checksums) if complete else None,
        )
