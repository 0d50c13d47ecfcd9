import json

import numpy as np

import quillax
from quillax.data.corpus import open_corpus, open_tokens

BYTES = quillax.load_tokenizer("bytes")


def jsonl(texts, key="text"):
    return "".join(json.dumps({"id": 1, key: text}, ensure_ascii=False) + "\n" for text in texts)


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(jsonl(texts), "utf-8")
    return path


def all_tokens(stream):
    return [token for block in stream.blocks() for token in block.tolist()]


def documents_in(stream, tokenizer=BYTES):
    tokens = np.array(all_tokens(stream))
    assert all(tokens[:1] == tokenizer.end_of_text)
    pieces = np.split(tokens, np.flatnonzero(tokens == tokenizer.end_of_text))[1:]
    return [tokenizer.decode_bytes(piece.tolist()).decode() for piece in pieces]


def read(*paths, tokenizer=BYTES, **settings):
    """The documents that training would see at these paths."""
    config = quillax.DataConfig(paths=paths, **settings)
    return documents_in(open_tokens(config.paths, config, tokenizer), tokenizer)


def corpus(*paths, **settings):
    return open_corpus(quillax.DataConfig(paths=paths, **settings))


def prepare(out, *paths, shard=(0, 1), **settings):
    config = quillax.DataConfig(paths=paths, **settings)
    return quillax.prepare(out, config, shard_index=shard[0], num_shards=shard[1])
