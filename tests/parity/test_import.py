import inspect
import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import quillax
from quillax.chat.chat_template import chat_ids
from quillax.chat.replies import examples
from quillax.model.positions import Rotary
from tests.helpers import chat, random_run
from tests.parity.peers import TEXTS, their_logits, their_model

IDS = np.random.default_rng(0).integers(0, 259, 64).tolist()
SHAPE = {
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 0.1,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}
        | {"attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 12}),
    "qwen2": ("qwen2", {"sliding_window": 9}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3 windowed": (
        "qwen3",
        {"head_dim": 8, "attention_bias": True, "use_sliding_window": True, "sliding_window": 9}
        | {"max_window_layers": 0},
    ),
    "gpt2": ("gpt2", {"n_inner": 40, "tie_word_embeddings": False}),
}


@pytest.fixture(scope="module")
def byte_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    random_run(folder / "run")
    quillax.export(folder / "run", folder / "hf")
    return folder / "hf"


def as_published(name):
    """AutoTokenizer in transformers 5 rebuilds SmolLM2's without its rule for digits."""
    return transformers.PreTrainedTokenizerFast.from_pretrained(name)


def saved_by_them(name, folder, tokenizer, dtype=torch.float32):
    kind, settings = FAMILIES[name]
    ends = {"bos_token_id": 256, "eos_token_id": 256}
    config = transformers.AutoConfig.for_model(kind, **SHAPE | ends | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data = torch.randn_like(weight) * 0.25 + 0.7 * (weight.ndim == 1)
    model.to(dtype).save_pretrained(folder)
    for file in tokenizer.glob("tokenizer*"):
        shutil.copy(file, folder)
    return their_model(folder)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_comes_in_and_goes_out_with_its_logits(name, byte_tokenizer, tmp_path):
    dtype = {"llama3": torch.bfloat16, "qwen2": torch.float16}.get(name, torch.float32)
    expected = their_logits(saved_by_them(name, tmp_path / "in", byte_tokenizer, dtype), IDS)
    np.testing.assert_allclose(
        quillax.load(tmp_path / "in", "float32").logits(IDS), expected, atol=1e-4
    )
    quillax.export(tmp_path / "in", tmp_path / "out")
    np.testing.assert_allclose(
        their_logits(their_model(tmp_path / "out"), IDS), expected, atol=1e-4
    )


@pytest.mark.parametrize("name", ["llama", "llama3"])
def test_version_4s_spelling_of_rope_is_read(name, byte_tokenizer, tmp_path):
    expected = their_logits(saved_by_them(name, tmp_path, byte_tokenizer), IDS)
    config = json.loads((tmp_path / "config.json").read_bytes())
    rope = config.pop("rope_parameters")
    config |= {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": rope if name == "llama3" else None,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    np.testing.assert_allclose(quillax.load(tmp_path, "float32").logits(IDS), expected, atol=1e-4)


def test_the_other_rope_layout_would_be_caught(byte_tokenizer, tmp_path, monkeypatch):
    expected = their_logits(saved_by_them("llama", tmp_path, byte_tokenizer), IDS)
    rotation = Rotary.rotation

    def interleaved(self, positions):
        rotate = rotation(self, positions)
        return lambda heads: rotate(jnp.concatenate([heads[..., ::2], heads[..., 1::2]], axis=-1))

    monkeypatch.setattr(Rotary, "rotation", interleaved)
    assert np.abs(quillax.load(tmp_path, "float32").logits(IDS) - expected).max() > 0.1


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models(name):
    ours, theirs = quillax.load(f"hf:{name}", "float32"), their_model(name)
    tokenizer, source = (
        as_published(name),
        inspect.getsource(json.decoder),
    )
    for text in [*TEXTS, source]:
        assert ours.tokenizer.encode(text) == tokenizer(text).input_ids
        assert ours.tokenizer.decode(ours.tokenizer.encode(text)) == text
    ids = ours.tokenizer.encode(" ".join(topics["execmodel"].split()))[:1024]
    assert len(ids) == 1024
    errors = np.abs(ours.logits(ids) - their_logits(theirs, ids)).max(axis=1)
    # At a few positions, GPT-2 magnifies float32's rounding past 1e-3, in transformers too.
    assert np.quantile(errors, 0.95) < 1e-3
    assert errors.max() < (5e-2 if name.endswith("gpt2") else 1e-3)

    prompt = tokenizer("The meaning of life is", return_tensors="pt")
    for options in {}, {"repetition_penalty": 1.3}, {"beams": 4, "length_penalty": 2.0}:
        (made,) = ours.generate("The meaning of life is", temperature=0, max_tokens=12, **options)
        respelt = {key.replace("beams", "num_beams"): value for key, value in options.items()}
        expected = theirs.generate(**prompt, do_sample=False, max_new_tokens=12, **respelt)
        assert made.token_ids == expected[0, 5:].tolist()


def test_beams_that_end_early_equal_theirs(byte_tokenizer, tmp_path):
    theirs, ends = saved_by_them("qwen3", tmp_path, byte_tokenizer), [256, *range(0, 200, 9)]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    ours, reasons = quillax.load(tmp_path, "float32"), set()
    for start, penalty in enumerate([0.0, 1.0, 2.0, -1.0] * 3):
        prompt, shared = (
            IDS[start : start + 5],
            {"length_penalty": penalty, "repetition_penalty": 1.2},
        )
        found = ours.generate([prompt], beams=3, n=2, max_tokens=14, **shared)
        expected = theirs.generate(
            torch.tensor([prompt]),
            num_beams=3,
            num_return_sequences=2,
            max_new_tokens=14,
            eos_token_id=ends,
            pad_token_id=256,
            output_scores=True,
            return_dict_in_generate=True,
            **shared,
        )
        assert [each.score for each in found] == pytest.approx(
            expected.sequences_scores.tolist(), abs=1e-3
        )
        for each, ids in zip(found, expected.sequences.tolist(), strict=True):
            assert each.token_ids == ids[5 : 5 + len(each.token_ids)]
            reasons.add(each.finish_reason)
    assert reasons == {"stop", "length"}


def test_a_real_chat_template():
    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", chat(*TEXTS[:3])
    expected = as_published(name).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True
    )
    assert chat_ids(quillax.load_tokenizer(f"hf:{name}"), messages) == expected["input_ids"]


@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_with_a_start_token(tmp_path, legacy):
    learner = tokenizers.SentencePieceBPETokenizer()
    learner.train(
        [inspect.__file__], 500, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    learned = json.loads(learner.to_str())["model"]
    pieces = [*learned["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    made = transformers.LlamaTokenizer(
        {piece: n for n, piece in enumerate(pieces)},
        [*map(tuple, learned["merges"])],
        add_bos_token=True,
    )
    backend, normalizers = made.backend_tokenizer, tokenizers.normalizers
    if legacy:
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
        "{{ '[INST] ' + m.content + ' [/INST]' }}{% else %}{{ ' ' + m.content + eos_token }}"
        "{% endif %}{% endfor %}"
    )
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    theirs.save_pretrained(tmp_path)

    ours = quillax.load_tokenizer(Path(tmp_path))
    for text in TEXTS:
        assert [*ours.usage.start_ids, *ours.encode(text)] == theirs(text).input_ids
        assert ours.decode(ours.encode(text)) == text
        assert ours.decode_bytes(ours.encode(text, continues=True)) == text.encode()
    messages = chat("the self", "return it", "more")
    assert (
        chat_ids(ours, messages)
        == theirs.apply_chat_template(messages, return_dict=True)["input_ids"]
    )
    ((ids, scored),) = examples(ours, messages, 999)
    assert ours.spelling(np.compress(scored, ids).tolist()) == " return it</s>"
    hostile = chat_ids(ours, chat("a</s><s>b"))
    assert (ours.decode(hostile), hostile.count(1), 2 in hostile) == (
        "[INST] a</s><s>b [/INST]",
        1,
        False,
    )
