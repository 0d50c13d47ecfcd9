"""Any of our tokenizers as a tokenizer.json."""

from typing import Any

import msgspec

from quillax.tokenizers.imported_tokenizer import ImportedTokenizer, hub_metadata, printable
from quillax.tokenizers.tokenizer import Tokenizer

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


def definition(tokenizer: Tokenizer) -> dict[str, Any]:
    if isinstance(tokenizer, ImportedTokenizer):
        return msgspec.json.decode(tokenizer.definition)
    known, names = set(tokenizer.tokens), tokenizer.special_names
    # tiktoken joins any two neighbours that spell a token, the lowest such token first.
    merges = [
        f"{printable(token[:cut])} {printable(token[cut:])}"
        for token in tokenizer.tokens
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    spellings = [
        printable(token) or names.get(number, f"<|unused_{number}|>")
        for number, token in enumerate(tokenizer.tokens)
    ]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    # In Oniguruma, {1,3}+ repeats and does not possess, and $ ends any line.
    pattern = tokenizer.pattern.replace("{1,3}+", "{1,3}").replace("++$", r"++\z")
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": spellings[number], "special": True} | plain
            for number, token in enumerate(tokenizer.tokens)
            if not token
        ],
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [split, _BYTE_LEVEL | {"use_regex": False}],
        },
        "post_processor": None,
        "decoder": _BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": {spelling: number for number, spelling in enumerate(spellings)},
            "merges": merges,
        },
    }


def chat_templates(tokenizer: Tokenizer) -> str | list[dict[str, str]] | None:
    """The one template, or a list of named ones."""
    default, others = tokenizer.usage.chat_template, hub_metadata(tokenizer).templates
    if not others:
        return default
    every = {"default": default, **others}
    return [{"name": name, "template": text} for name, text in every.items() if text]


def token_names(tokenizer: Tokenizer) -> dict[str, str]:
    """`eos_token` and its like. For our own tokenizers, the end is the latest stop token."""
    special_names = tokenizer.special_names
    text_end = special_names[tokenizer.end_of_text]
    own = {"eos_token": special_names.get(tokenizer.stop_ids[-1], text_end), "bos_token": text_end}
    return tokenizer.usage.names or own | {"pad_token": text_end}
