"""What needs no peer. tests/parity compares with transformers and llama.cpp themselves."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import quillax
from quillax import sharding
from quillax.interop import to_hugging_face
from quillax.interop.stored import open_model
from tests.helpers import assert_trees_close, snapshot
from tests.interop.folders import edit


@pytest.fixture(scope="module")
def exported(random_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    quillax.export(random_model.folder, folder)
    return folder


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "model")


def test_several_files_stream_into_their_shards(random_model, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(to_hugging_face, "SHARD_BYTES", 40_000)
    quillax.export(random_model.folder, tmp_path / "out")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 2
    split = open_model(tmp_path / "out").params(sharding.make_mesh((1, 4, 1, 2)))
    assert split["blocks"]["mlp"]["up"].addressable_shards[0].data.shape == (2, 32, 8)
    assert_trees_close(split, open_model(exported).params(sharding.make_mesh()), 0)
    logits = quillax.load(tmp_path / "out", "float32").logits(range(30))
    np.testing.assert_allclose(logits, random_model.reference(range(30)), atol=2e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type gemma is not implemented"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type yarn"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "hidden_act relu"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "some layers"),
        ({"num_hidden_layers": 1}, "has 'layers.1"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"intermediate_size": 65}, "needs floats of shape"),
        ({"hidden_size": "wide"}, "config.json.*width cannot"),
        ({"vocab_size": None}, "vocab_size is missing"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(quillax.InputError, match=message):
        quillax.load(folder)


def test_an_untied_model_needs_its_head(folder):
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    with pytest.raises(quillax.InputError, match=r"lacks lm_head\.weight"):
        quillax.load(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-50])
    with pytest.raises(quillax.InputError, match=name):
        quillax.load(folder)


def test_an_index_cannot_lead_out_of_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    with pytest.raises(quillax.InputError, match="Only safetensors"):
        quillax.load(folder)
    for name in "../outside.safetensors", str(folder.parent / "outside.safetensors"):
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {"a": name}})
        )
        with pytest.raises(quillax.InputError, match="not in its folder"):
            quillax.load(folder)


def test_every_listed_end_token_stops_and_survives_export(folder, tmp_path):
    free = (
        quillax.load(folder)
        .generate("a", temperature=0, max_tokens=9, ignore_eos=True)[0]
        .token_ids
    )
    cut = next(at for at in range(2, 9) if free[at] not in free[:at])
    edit(folder / "generation_config.json", eos_token_id=[258, free[cut]])
    made = quillax.load(folder).generate("a", temperature=0)[0]
    assert (made.token_ids, made.finish_reason) == (free[:cut], "stop")
    quillax.export(folder, tmp_path / "again")
    ends = json.loads((tmp_path / "again/generation_config.json").read_bytes())["eos_token_id"]
    assert ends == [258, free[cut]]


def test_an_imported_tokenizer_keeps_markers_as_text_and_can_be_saved(exported, tmp_path):
    imported, text = quillax.load_tokenizer(exported), "a<|im_end|> 春\ud800"
    imported.save(tmp_path / "saved.json")
    for tokenizer in imported, quillax.load_tokenizer(tmp_path / "saved.json"):
        assert tokenizer.encode(text) == quillax.load_tokenizer("bytes").encode(text)
        assert (tokenizer.fingerprint, tokenizer.usage) == (imported.fingerprint, imported.usage)


def test_an_export_overwrites_nothing_and_a_failed_one_leaves_nothing(
    random_model, folder, monkeypatch
):
    before = snapshot(folder.parent)
    for out, format in (folder, "hf"), (folder / "config.json", "gguf"):
        with pytest.raises(quillax.InputError, match="already exists"):
            quillax.export(random_model.folder, out, format)

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(to_hugging_face, "write_record", full)
    with pytest.raises(quillax.QuillaxError, match="No space"):
        quillax.export(random_model.folder, folder.parent / "new")
    assert (snapshot(folder.parent), list(folder.parent.iterdir())) == (before, [folder])


def test_a_template_may_be_a_link_to_the_hubs_cache_but_not_to_a_private_file(folder, tmp_path):
    link, blob = folder / "chat_template.jinja", tmp_path / "models--a--b" / "blobs" / "0af3"
    blob.parent.mkdir(parents=True)
    blob.write_text("{{ messages }}")
    link.symlink_to(blob)
    assert quillax.load_tokenizer(folder).usage.chat_template == blob.read_text()
    link.unlink()
    link.symlink_to(blob.rename(tmp_path / "token"))
    with pytest.raises(quillax.InputError, match="link that leaves"):
        quillax.load_tokenizer(folder)
