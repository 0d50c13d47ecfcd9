import json

import numpy as np
import pytest
import transformers

import quillax
from quillax.chat.chat_template import with_template
from quillax.tokenizers.imported_tokenizer import ImportedTokenizer
from tests.helpers import GPT2, chat, fit, random_run
from tests.parity import peers

MESSAGES, IDS = chat("a", "b c", "d"), list(range(40, 104))
VARIANTS = {
    "qwen3": {"kv_heads": 2, "rope_base": 500_000},
    "llama": {"qk_norm": False, "kv_heads": 2, "rope_base": 50, "rope_factor": 2, "bias": "all"},
    "llama3": {"qk_norm": False, "rope_base": 500, "rope_factor": 8, "rope_bands": (8, 60)},
    "qwen2": {"qk_norm": False, "bias": "qkv", "tie_embeddings": True},
    "mistral": {"qk_norm": False, "window": 7},
    "gpt2": GPT2,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, text_file, trained_tokenizer):
    """Default models trained here, and random ones of each other family."""
    folder, shape = tmp_path_factory.mktemp("runs"), {"context": 64}
    fit(folder / "bytes", text_file, model=shape, train={"steps": 60})
    fit(folder / "trained", text_file, model=shape, data={"tokenizer": trained_tokenizer})
    fit(folder / "tied", text_file, model=shape | {"tie_embeddings": True}, train={"steps": 10})
    tokenizer = with_template(quillax.load_tokenizer(trained_tokenizer))
    for name, settings in VARIANTS.items():
        random_run(folder / name, tokenizer, **shape | settings)
    return {path.name: (path, quillax.load(path, "float32")) for path in folder.iterdir()}


def test_transformers_4_and_5_give_our_logits_ids_and_prompts(runs, tmp_path):
    requests = [
        (quillax.export(run, tmp_path / name).path, IDS, MESSAGES)
        for name, (run, _) in runs.items()
    ]
    versions = zip(
        peers.outputs_of_version_4(*requests),
        (peers.outputs(*each) for each in requests),
        strict=True,
    )
    for (name, (_, ours)), both in zip(runs.items(), versions, strict=True):
        for logits, encoded, prompt in both:
            np.testing.assert_allclose(logits, ours.logits(IDS), atol=1e-4, err_msg=name)
            assert encoded == [ours.tokenizer.encode(text) for text in peers.TEXTS], name
            assert prompt == (ours.chat_ids(MESSAGES) if name in VARIANTS else None)
        theirs = peers.their_model(tmp_path / name)
        is_tied = theirs.lm_head.weight is theirs.get_input_embeddings().weight
        assert is_tied == ours.config.model.tie_embeddings


def test_llama_cpp_gives_our_greedy_text_and_ids(runs, tmp_path):
    for name, (run, ours) in runs.items():
        path = tmp_path / f"{name}.gguf"
        if name == "mistral":
            with pytest.raises(quillax.InputError, match=r"model\.window"):
                quillax.export(run, path, "gguf")
            continue
        quillax.export(run, path, "gguf")
        (made,) = ours.generate("the cat sat on the mat and then", temperature=0, max_tokens=24)
        assert len(made.token_ids) > 8, name
        banned = np.flatnonzero(~ours.tokenizer.can_be_generated)
        theirs = peers.llama_cpp_text(path, "the cat sat on the mat and then", 24, banned)
        assert theirs.startswith(made.text), name
        text = "".join(peers.TEXTS) + "."
        assert peers.llama_cpp_ids(path, text) == ours.tokenizer.encode(text), name


def test_a_real_model_in_llama_cpp_at_8_bits(tmp_path):
    name, text = "hf:HuggingFaceTB/SmolLM2-135M", "".join(peers.TEXTS) + "."
    quillax.export(name, path := tmp_path / "model.gguf", "gguf", "int8")
    assert peers.llama_cpp_ids(path, text) == quillax.load_tokenizer(name).encode(text)
    assert peers.llama_cpp_text(path, "one, two, three, four,", 4).startswith(" five, six,")


def test_tiktokens_own_patterns_survive_export(tmp_path, monkeypatch):
    from tiktoken_ext import openai_public

    real = quillax.load_tokenizer("hf:openai-community/gpt2")
    assert isinstance(real, ImportedTokenizer)
    ranks = {token: rank for rank, token in enumerate(real.tokens) if token}
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
    for name in "r50k_base", "cl100k_base", "o200k_base":
        pattern = openai_public.ENCODING_CONSTRUCTORS[name]()["pat_str"]
        ours = quillax.Tokenizer(name, pattern, [*real.tokens, b"", b""], {"<|endoftext|>": 50_257})
        random_run(tmp_path / name, ours, width=8, heads=2, layers=1)
        out = quillax.export(tmp_path / name, tmp_path / f"{name}-hf").path
        assert quillax.export(tmp_path / name, tmp_path / "x.gguf", "gguf", dry_run=True)
        theirs = transformers.AutoTokenizer.from_pretrained(out)
        assert theirs.eos_token_id == 50_257
        for text in *peers.TEXTS, json.__doc__, "a  \n b \n":
            assert theirs(text).input_ids == ours.encode(text), name
