"""Dataset folders, from the Hugging Face hub or `save_to_disk`: which files are of which split."""

import fnmatch
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from upath import UPath

from quillax.common.files import reading
from quillax.common.records import read_record
from quillax.data.reading.formats import CODE, ending_of, kind_by_name
from quillax.errors import InputError

CARD = "README.md"
# The words by which `datasets` knows a split.
_SPLIT_FOR_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_CARD_KEYS = {"configs", "dataset_info", "task_categories", "size_categories", "pretty_name"}
_PAPERWORK = re.compile(r"(?i)(readme|licen[cs]e|changelog|citation|requirements)\.(md|txt|rst)")
_HUB_SHARD = re.compile(r"\d{5}-of-\d{5}")


@dataclass
class Splits:
    """Names of files, relative to a folder. An ordinary folder has them all in `train`."""

    train: list[str] = field(default_factory=list)
    validation: list[str] = field(default_factory=list)
    test: list[str] = field(default_factory=list)

    def add(self, split: str | None, name: str) -> None:
        if split:
            getattr(self, split).append(name)


def splits_of(folder: UPath, names: list[str]) -> Splits:
    """Sort a folder's readable files. Those in no split are not data, or of some other split."""
    card = _front_matter(folder) if CARD in names else {}
    data = _without_bookkeeping(folder, names)
    if declared := _declared_splits(folder, card, data):
        return declared
    is_dataset = not (_CARD_KEYS.isdisjoint(card) and _METADATA.isdisjoint(names))
    labels = _labels(data, names, is_dataset)
    paperwork = {name for name in data if is_paperwork(name)}
    rest = [name for name in data if name not in paperwork and name not in labels]
    if not (is_dataset or labels) and (not rest or any(map(_is_text, rest))):
        return Splits(data)
    left_out = paperwork | _outside_the_splits(rest, labels, is_dataset)
    splits = Splits()
    for name in data:
        splits.add(None if name in left_out else labels.get(name, "train"), name)
    return splits


def splits_of_token_files(names: list[str]) -> Splits:
    """As in train.bin, val.bin and test.bin. Files that name no split are trained on."""
    splits = Splits()
    for name in names:
        splits.add(_split_by_path(name) or "train", name)
    return splits


def splits_of_matches(names: list[str]) -> Splits | None:
    """Of the files that a glob matched, if they are a train split and some other split.

    The user asked for these files, so one that names no split is trained on.
    """
    labels = _labels(names, names, is_dataset=False)
    labels |= {
        name: split
        for name in names
        if kind_by_name(name) == "tokens" and (split := _split_by_path(name))
    }
    has_train = "train" in labels.values()
    splits = Splits()
    for name in names:
        is_of_other_split = has_train and name not in labels and is_hub_shard(name)
        if not (is_of_other_split or is_paperwork(name)):
            splits.add(labels.get(name, "train"), name)
    return splits if splits.train and (splits.validation or splits.test) else None


def is_dataset_listing(folder: UPath, names: set[str]) -> bool:
    """Whether these entries of a folder show that it is a dataset, and not ordinary files."""
    if not _METADATA.isdisjoint(names):
        return True
    if CARD in names and not _CARD_KEYS.isdisjoint(_front_matter(folder)):
        return True
    return CARD in names and any(is_hub_shard(path.name) for path in folder.glob("data/*"))


def is_paperwork(name: str) -> bool:
    return bool(_PAPERWORK.fullmatch(posixpath.basename(name)))


def is_hub_shard(name: str) -> bool:
    """Whether it is named like test-00000-of-00001.parquet."""
    return bool(_HUB_SHARD.search(name))


def _labels(data: list[str], names: list[str], is_dataset: bool) -> dict[str, str]:
    """The split of each file whose name tells it, and does not just happen to say `test`."""
    labels = {name: split for name in data if (split := _split_by_path(name))}
    others = (name for name in data if name not in labels and _is_text(name))
    texts = [name for name in others if not is_paperwork(name)]
    found = set(labels.values())
    has_both = "train" in found and len(found) > 1 and not any(map(_is_plain_text, texts))
    is_source_tree = any("/" in name for name in texts)
    if is_dataset or (not is_source_tree and (has_both or any(map(_has_bare_word, labels)))):
        return labels
    saved = {above for above, base in map(posixpath.split, names) if base in _METADATA}
    return {
        name: split
        for name, split in labels.items()
        if is_hub_shard(name) or posixpath.dirname(name) in saved
    }


def _outside_the_splits(rest: list[str], labels: dict[str, str], is_dataset: bool) -> set[str]:
    """Scripts, and the files beside a train split, which may hold the other splits' text too."""
    train = [name for name, split in labels.items() if split == "train"]
    if is_dataset and train:
        return set(rest)
    if is_dataset:
        data = [name for name in rest if not _is_text(name)]
        data = data or [name for name in rest if ending_of(name) not in CODE] or rest
        return set(rest) - set(data)
    if not train:
        return set()
    beside = {"", *map(posixpath.dirname, train)} if len(train) < len(labels) else set()
    return {
        name
        for name in rest
        if posixpath.dirname(name) in beside or ("/" not in name and ending_of(name) in CODE)
    }


def _split_by_path(name: str) -> str | None:
    """By a folder that is named for a split, then by a word of the file's name or a folder's."""
    *folders, base = name.lower().split("/")
    if ending_of(base) in CODE or is_paperwork(base):
        return None
    exact = [_SPLIT_FOR_WORD[folder] for folder in folders if folder in _SPLIT_FOR_WORD]
    parts = [base, *folders] if _is_plain_text(base) or not _is_text(base) else folders
    return next(filter(None, [*exact, *map(_split_by_word, parts)]), None)


def _split_by_word(text: str) -> str | None:
    words = reversed(re.split(r"[-._ 0-9]+", text.lower()))
    return next(filter(None, map(_SPLIT_FOR_WORD.get, words)), None)


def _has_bare_word(name: str) -> bool:
    """As `val.jsonl`, `train_01.txt` and `test/a.txt` have, and `test-of-time.txt` has not."""
    parts = (re.split(r"[-_ ]?\d|\.", part)[0] for part in name.lower().split("/"))
    return any(part in _SPLIT_FOR_WORD for part in parts)


def _is_text(name: str) -> bool:
    return kind_by_name(name) == "text"


def _is_plain_text(name: str) -> bool:
    return ending_of(name) in (".txt", ".text")


class _SavedState(msgspec.Struct):
    """The part of `save_to_disk`'s state.json that says which files hold the rows."""

    data_files: list[dict[str, str]] = msgspec.field(name="_data_files")


def _without_bookkeeping(folder: UPath, names: list[str]) -> list[str]:
    """`datasets` keeps its records beside the data, and the results of every `map` and `filter`."""
    present = set(names)
    saved = {above for above, base in map(posixpath.split, names) if base == "dataset_info.json"}
    listed = {
        above: list(_listed_files(folder, above, present))
        for above in saved
        if posixpath.join(above, "state.json") in present
    }

    def is_data(name: str) -> bool:
        above, base = posixpath.split(name)
        if above in listed:
            return name in listed[above]
        return base not in _METADATA and not (above in saved and base.startswith("cache-"))

    return list(filter(is_data, names))


def _listed_files(folder: UPath, above: str, present: set[str]) -> Iterator[str]:
    state = folder / posixpath.join(above, "state.json")
    for entry in read_record(state, _SavedState).data_files:
        if (name := posixpath.join(above, entry.get("filename", ""))) not in present:
            raise InputError(f"{state} lists {name}, which is missing. Copy the dataset again.")
        yield name


def _front_matter(folder: UPath) -> dict[str, Any]:
    import yaml

    with reading(folder / CARD):
        match = re.match(
            rb"(?s)(?:\xef\xbb\xbf)?\s*---\s*\n(.*?)\n---", (folder / CARD).read_bytes()
        )
    try:
        content = yaml.safe_load(match[1]) if match else None
    except yaml.YAMLError, RecursionError:
        return {}  # Markdown draws a rule with the same three dashes.
    return content if isinstance(content, dict) else {}


class _SplitFiles(msgspec.Struct):
    split: str
    path: str | list[str]


class _Configuration(msgspec.Struct):
    config_name: str | int = "default"
    data_files: str | list[str | _SplitFiles] = []
    data_dir: str = ""
    default: bool = False


def _declared_splits(folder: UPath, card: dict[str, Any], names: list[str]) -> Splits | None:
    """What the card's `configs` say, of the only configuration that is here or the default."""
    try:
        configurations = msgspec.convert(card.get("configs") or [], list[_Configuration])
    except msgspec.ValidationError as error:
        raise InputError(f"{folder / CARD} has malformed configs: {error}.") from None
    present = []
    for each in configurations:
        if (splits := _matched(folder, each, names)) != Splits():
            if each.default or each.config_name == "default":
                return splits
            present.append((str(each.config_name), splits))
    if len(present) > 1:
        raise InputError(
            f"{folder} holds {len(present):,} configurations of a dataset, and none is the "
            f"default: {', '.join(name for name, _ in present):.200}. Name the folders or files of "
            "those to read."
        )
    return present[0][1] if present else None


def _matched(folder: UPath, configuration: _Configuration, names: list[str]) -> Splits:
    def matching(patterns: str | list[str]) -> list[str]:
        below = configuration.data_dir
        listed = [patterns] if isinstance(patterns, str) else patterns
        whole = (posixpath.normpath(posixpath.join(below, pattern)) for pattern in listed)
        found = (name for pattern in whole for name in _glob(pattern, names))
        return [name for name in dict.fromkeys(found) if name != CARD]

    entries, splits = configuration.data_files, Splits()
    if not entries:
        return splits_of(folder, matching("**")) if configuration.data_dir else splits
    others = []
    for entry in [entries] if isinstance(entries, str) else entries:
        if isinstance(entry, str):
            splits.train += matching(entry)
        elif split := _split_by_word(entry.split):
            getattr(splits, split).extend(matching(entry.path))
        else:
            others += matching(entry.path)
    splits.train = splits.train or others  # Some datasets name their splits by language or year.
    return splits


def _glob(pattern: str, names: list[str]) -> list[str]:
    """A single `*` stays within a folder."""
    if "**" in pattern:
        return fnmatch.filter(names, pattern.replace("**/", "*"))
    depth = pattern.count("/")
    return [name for name in fnmatch.filter(names, pattern) if name.count("/") == depth]
