"""What a Hugging Face folder says beyond its shape is honoured, or refused, and is exported."""

import json
import shutil

import gguf
import numpy as np
import pytest
import scipy.special
import tokenizers

import quillax
from quillax.cli import main
from tests.helpers import chat, write_lines
from tests.interop.folders import (
    INST_TEMPLATE,
    byte_level,
    edit,
    edit_weights,
    model_folder,
    sentencepiece,
)

IDS = list(range(10, 40))
GENERATION = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "bos_token_id": 7}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("llama") / "model", byte_level())


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def logits(folder):
    return quillax.load(folder, "float32").logits(IDS)


def tokens(folder, **options):
    return (
        quillax.load(folder, "float32").generate("the cat", max_tokens=24, **options)[0].token_ids
    )


def test_a_head_that_differs_is_not_tied_whatever_the_config_says(original, folder, tmp_path):
    edit(folder / "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(logits(folder), logits(original))
    quillax.export(folder, tmp_path / "out")
    np.testing.assert_array_equal(logits(tmp_path / "out"), logits(original))


@pytest.mark.parametrize("dropped", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_matrix_loads_under_either_name_or_both(folder, dropped):
    edit_weights(folder, lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"]}))
    expected = logits(folder)
    edit(folder / "config.json", tie_word_embeddings=True)
    edit_weights(folder, lambda weights: weights.pop(dropped, None))
    assert quillax.LanguageModel(folder).config.model.tie_embeddings
    np.testing.assert_array_equal(logits(folder), expected)


def test_an_adapter_is_refused_beside_its_base_or_alone(folder, tmp_path):
    (tmp_path / "alone").mkdir()
    for place in folder, tmp_path / "alone":
        edit(place / "adapter_config.json", peft_type="LORA")
        with pytest.raises(quillax.InputError, match=r"PEFT adapter.*merge_and_unload"):
            quillax.load(place)


def test_the_config_may_name_the_weights(original, folder):
    shutil.copy(folder / "model.safetensors", folder / "final.safetensors")
    edit_weights(folder, lambda w: w.update({"model.norm.weight": -w["model.norm.weight"]}))
    edit(folder / "config.json", transformers_weights="final.safetensors")
    np.testing.assert_array_equal(logits(folder), logits(original))


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": False},
        {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}},
        {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 50}}},
        {"layer_types": ["chunked_attention"] * 2},
        {"rope_scaling": {"type": "linear", "factor": 2}, "rope_theta": None}
        | {"rope_parameters": {"rope_theta": 50}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_what_would_change_the_logits_is_refused_by_name(folder, changes):
    edit(folder / "config.json", **changes)
    with pytest.raises(quillax.InputError, match=next(iter(changes))):
        quillax.load(folder)


def test_the_models_sampling_settings_are_defaults(original, folder, tmp_path, capsys):
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.5}
    edit(folder / "generation_config.json", do_sample=True, **settings)
    expected = tokens(original, seed=1, **settings)
    assert tokens(folder, seed=1) == expected != tokens(original, seed=1)
    assert tokens(folder, seed=1, top_k=3) == tokens(original, seed=1, **settings | {"top_k": 3})
    assert tokens(folder, beams=2) == tokens(original, beams=2, repetition_penalty=1.5)

    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "the cat"}])
    flags = "--seed=1", "--max-tokens=24", "--precision=float32", "--json"
    assert main(["generate", str(folder), "--input", str(prompts), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected


def test_a_greedy_model_samples_only_when_asked(original, folder):
    edit(folder / "generation_config.json", do_sample=False)
    assert tokens(folder) == tokens(original, temperature=0)
    assert tokens(folder, seed=1) == tokens(original, seed=1)


@pytest.mark.parametrize(
    "changes",
    [
        {"no_repeat_ngram_size": 2},
        {"min_new_tokens": 5},
        {"bad_words_ids": [[5, 6]]},
        {"suppress_tokens": [2]},
        {"num_beams": 4},
        {"typical_p": 0.5},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_an_unimplemented_generation_setting_refuses_only_generation(folder, changes):
    edit(folder / "generation_config.json", **changes)
    model = quillax.LanguageModel(folder)
    with pytest.raises(quillax.InputError, match=rf"{next(iter(changes))}.*\n.*generation_config"):
        model.generate("a")
    assert quillax.LanguageModel(folder, generation_config=False).sampling({}).temperature == 1


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_a_fine_tunes_export_keeps_its_parents_settings(folder, text_file, tmp_path, kind):
    edit(folder / "generation_config.json", **GENERATION, no_repeat_ngram_size=3)
    templates = {"default": INST_TEMPLATE, "tool_use": "{{ tools }}"}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    kept = {"chat_template": listed, "padding_side": "left", "sep_token": "<|endoftext|>"}
    edit(folder / "tokenizer_config.json", **kept)
    chats = [{"messages": chat(f"the cat {n}", "sat")} for n in range(40)]
    data = text_file if kind == "text" else write_lines(tmp_path / "chats.jsonl", chats)
    settings = {"data": {"paths": data}, "train": {"steps": 1}, "mesh": {"data": 1}}
    config = quillax.finetuning(folder, tmp_path / "run", settings)
    quillax.Trainer(config, tmp_path / "run", from_model=folder).fit()
    shutil.rmtree(folder)

    quillax.export(tmp_path / "run", out := tmp_path / "out")
    generation = json.loads((out / "generation_config.json").read_bytes())
    assert generation.items() >= (GENERATION | {"no_repeat_ngram_size": 3}).items()
    assert json.loads((out / "config.json").read_bytes())["bos_token_id"] == 7
    assert json.loads((out / "tokenizer_config.json").read_bytes()).items() >= kept.items()

    fields = gguf.GGUFReader(quillax.export(tmp_path / "run", tmp_path / "m", "gguf").path).fields
    expected = {
        "general.sampling.temp": pytest.approx(0.6),
        "general.sampling.top_k": 20,
        "general.sampling.top_p": pytest.approx(0.95),
        "tokenizer.ggml.bos_token_id": 7,
        "tokenizer.chat_template": INST_TEMPLATE,
        "tokenizer.chat_template.tool_use": "{{ tools }}",
    }
    assert {key: fields[key].contents() for key in expected} == expected


def test_a_token_that_the_model_has_no_row_for_does_not_stop_it_loading(original, folder):
    backend = byte_level()
    backend.add_tokens([f"<{n}>" for n in range(400 - backend.get_vocab_size())])
    backend.add_special_tokens(["[PAD]"])
    backend.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", pad_token="[PAD]")
    np.testing.assert_array_equal(logits(folder), logits(original))


@pytest.mark.parametrize("kind", [byte_level, sentencepiece])
def test_an_ending_is_scored_wherever_the_text_is_cut(tmp_path, kind):
    model = quillax.load(model_folder(tmp_path / "model", kind()), "float32")
    tokenizer, text = model.tokenizer, "the cat sat slowly"
    pairs = [(text[:at], text[at:]) for at in range(1, len(text)) if text[at - 1] != " "]
    expected = []
    for prompt, ending in pairs:
        start, rest = model.prompt_ids(prompt), tokenizer.encode(ending, continues=True)
        assert tokenizer.decode(start + rest) == text
        table = scipy.special.log_softmax(model.logits(start + rest), axis=1)
        expected.append(table[np.arange(len(rest)) + len(start) - 1, rest].sum())
    with_ids = [(model.prompt_ids(prompt), ending) for prompt, ending in pairs]
    for given in pairs, with_ids:
        found = [each.log_probability for each in model.likelihoods(given)]
        assert found == pytest.approx(expected, abs=1e-3)


def test_an_added_token_keeps_its_own_spelling(folder):
    backend, marker = byte_level(), "<｜tool▁calls▁begin｜>"
    backend.add_tokens([tokenizers.AddedToken(marker, special=False)])
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = quillax.load_tokenizer(folder)
    assert tokenizer.decode(tokenizer.encode(marker)) == marker
