import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quillax import Config, InputError, ModelConfig
from quillax.config import SECTIONS
from quillax.config.settings import settings_of
from quillax.presets import preset_names

KEYS = [(name, each.name) for name, section in SECTIONS.items() for each in settings_of(section)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_defaults_then_preset_then_file_then_flags(tmp_path, encoding):
    path = tmp_path / "mine.toml"
    text = "# 设置\n[model]\nlayers = 5\nkv-heads = 1\n[train]\ntokens = 1e9\nbatch_size = 3\n"
    path.write_text(text, encoding, newline="\r\n")
    config = Config.from_toml(path, "tiny", model={"layers": "7"})
    assert (config.model.layers, config.model.kv_heads, config.model.width) == (7, 1, 64)
    assert (config.train.steps, config.train.tokens, config.train.batch_size) == (None, 10**9, 3)


def test_a_presets_rate_is_not_given_to_another_optimizer():
    tiny, adamw = Config.from_preset("tiny"), {"optimizer": {"name": "adamw"}}
    assert tiny.updated(adamw).optimizer.peak_rate == 0.002
    assert tiny.updated({"optimizer": {"learning_rate": 1e-4}}, adamw).optimizer.peak_rate == 1e-4


@pytest.mark.parametrize("name", preset_names())
def test_presets_survive_being_saved(name):
    config = Config.from_preset(name).resolved()
    assert Config().updated(config.to_dict()) == config
    assert config.model.hidden_width == Config.from_preset(name).model.hidden_width


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[model]\nwidht = 3", "Unknown setting model.widht. Did you mean model.width?"),
        ("[modle]\nwidth = 3", "Did you mean model?"),
        ("model = 3", "must be a table"),
        ("[model]\nwidth = 1.5", "model.width cannot be 1.5"),
        ("[model]\nwidth = true", "model.width cannot be True"),
        ("[optimizer]\nlearning-rate = nan", "optimizer.learning-rate cannot be nan"),
        ("[train]\nsteps = 1\ntokens = 1", "one budget"),
        ("[model\n", "line 1"),
        ("a = " + "[" * 100_000, "nested too deeply"),
        ("#" * 5_000_000, "longer than"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError) as refusal:
        Config.from_toml(tmp_path / "bad.toml")
    assert message in str(refusal.value)


def test_dataclasses_check_themselves():
    with pytest.raises(InputError, match=r"model\.heads cannot be 0"):
        ModelConfig(heads=0)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)


@given(
    st.lists(st.tuples(st.sampled_from(KEYS), scalars | st.lists(scalars, max_size=2)), max_size=2)
)
def test_any_value_is_refused_cleanly_or_survives_being_saved(changes):
    config = Config()
    with contextlib.suppress(InputError):
        config = config.updated(*({section: {key: value}} for (section, key), value in changes))
    assert Config().updated(config.to_dict()) == config
