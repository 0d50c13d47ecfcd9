"""Each setting in a folder that changes ids, logits or text, against transformers."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from tokenizers import processors

import quillax
from tests.helpers import GPT2, chat, random_run
from tests.interop.folders import INST_TEMPLATE, byte_level, edit, model_folder, sentencepiece
from tests.parity.peers import outputs_of_version_4, their_logits, their_model

IDS = list(range(10, 110))
TEXTS = ["the cat sat", "dog <think> ran\n and"]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}
THINK = {"content": "<think>", "special": False, "lstrip": True, "normalized": False}


def with_end_token():
    backend = byte_level()
    ends = [("<s>", 1), ("</s>", 2)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return backend


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({}, {"tie_word_embeddings": True}),
        ({}, {"rope_scaling": {}, "rope_parameters": LINEAR}),
        ({}, {"rope_scaling": LLAMA3, "original_max_position_embeddings": 16}),
        (GPT2, {"num_attention_heads": 2}),
    ],
    ids=["tied", "empty rope_scaling", "original context", "alias"],
)
def test_logits(tmp_path, settings, changes):
    folder = model_folder(tmp_path / "in", byte_level(), **settings)
    edit(folder / "config.json", **changes)
    expected = their_logits(their_model(folder), IDS)
    np.testing.assert_allclose(quillax.load(folder, "float32").logits(IDS), expected, atol=2e-4)
    quillax.export(folder, out := tmp_path / "out")
    np.testing.assert_allclose(their_logits(their_model(out), IDS), expected, atol=2e-4)


def test_an_adapter_that_transformers_applies_is_refused(tmp_path):
    folder = model_folder(tmp_path / "in", byte_level())
    plain = their_logits(base := their_model(folder), IDS)
    peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).save_pretrained(folder)
    assert np.abs(their_logits(their_model(folder), IDS) - plain).max() > 0.1
    with pytest.raises(quillax.InputError, match="PEFT adapter"):
        quillax.load(folder)


TOKENIZERS = {
    "prefix space": (byte_level, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "no prefix space": (
        sentencepiece,
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
    ),
    "sentencepiece": (sentencepiece, {"tokenizer_class": "LlamaTokenizer"}),
    "unread add_bos_token": (byte_level, {"add_bos_token": True}),
    "end token": (with_end_token, {}),
    "listed token": (byte_level, {"added_tokens_decoder": {"399": THINK}}),
    "extra token": (byte_level, {"extra_special_tokens": ["<|turn|>"]}),
    "named token": (byte_level, {"extra_special_tokens": {"turn_token": "<|turn|>"}}),
    "assumed names": (byte_level, {"tokenizer_class": "GPT2Tokenizer", "eos_token": ...}),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_ids_and_text(tmp_path, name):
    kind, changes = TOKENIZERS[name]
    folder = model_folder(tmp_path / "in", kind())
    template = INST_TEMPLATE + (
        "{{ turn_token }}<|turn|>" if "extra_special_tokens" in changes else ""
    )
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) | changes | {"chat_template": template}
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not ...}))
    quillax.export(folder, tmp_path / "out")

    ours, messages = quillax.LanguageModel(folder), chat("the cat", "sat", "and then")
    for place in folder, tmp_path / "out":
        theirs = transformers.AutoTokenizer.from_pretrained(place)
        for text in TEXTS[: 1 if kind is sentencepiece else 2]:
            ids = theirs(text).input_ids
            assert ours.prompt_ids(text) == ids
            for part in ids, ids[2:]:
                assert ours.tokenizer.decode(part) == theirs.decode(part, skip_special_tokens=True)
        assert ours.chat_ids(messages) == theirs.apply_chat_template(messages)["input_ids"]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_greedy_text_follows_the_generation_settings(tmp_path, file):
    folder = model_folder(tmp_path / "in", backend := byte_level())
    (folder / "generation_config.json").unlink()
    plain = quillax.load(folder, "float32").generate([IDS[:5]], temperature=0, max_tokens=30)[0]
    unused = list(range(backend.get_vocab_size(), 400))
    settings = {
        "repetition_penalty": 1.4,
        "suppress_tokens": [plain.token_ids[0], *unused],
        "bad_words_ids": [[plain.token_ids[1]]],
    }
    edit(folder / file, eos_token_id=2, **settings)
    quillax.export(folder, tmp_path / "out")
    (made,) = quillax.load(folder, "float32").generate([IDS[:5]], temperature=0, max_tokens=30)
    assert len(made.token_ids) == 30
    for place in folder, tmp_path / "out":
        expected = their_model(place).generate(torch.tensor([IDS[:5]]), max_new_tokens=30)
        assert made.token_ids == expected[0, 5:].tolist()


def test_a_llama_tokenizers_start_token_is_as_in_version_4_and_survives_export(tmp_path):
    backend = sentencepiece()
    backend.post_processor = processors.TemplateProcessing("$A")
    folder = model_folder(tmp_path / "in", backend)
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    ((_, encoded, _),) = outputs_of_version_4((str(folder), IDS, None))
    ids = quillax.LanguageModel(folder).prompt_ids("the cat")
    assert ids[0] == encoded[0][0] == 1
    quillax.export(folder, tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("the cat") == ids


def test_our_numbers_keep_their_ids_in_a_qwen2_shape(tmp_path):
    tokens = [*quillax.load_tokenizer("bytes").tokens[:256], b"20", b"202"]
    tokenizer = quillax.Tokenizer.from_tokens("numbers", tokens)
    random_run(tmp_path / "run", tokenizer, qk_norm=False, bias="qkv", context=128)
    quillax.export(tmp_path / "run", out := tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    assert theirs.encode("in 2027") == tokenizer.encode("in 2027")
    ours = quillax.load(tmp_path / "run", "float32").logits(IDS)
    np.testing.assert_allclose(their_logits(their_model(out), IDS), ours, atol=2e-4)


def test_an_ending_inside_a_word():
    name = "distilbert/distilgpt2"
    encode = transformers.AutoTokenizer.from_pretrained(name).encode
    (ending,) = encode("ld")
    logits = torch.tensor(their_logits(their_model(name), encode("hello wor"))[-1])
    (found,) = quillax.load(f"hf:{name}", "float32").likelihoods([("hello wor", "ld")])
    assert found.log_probability == pytest.approx(logits.log_softmax(0)[ending].item(), abs=1e-3)
    assert found.is_greedy == (logits.argmax() == ending)
