"""`--no-generation-config`, through the command line."""

import json

from quillax.cli import main
from tests.interop.folders import byte_level, edit, model_folder


def test_the_flag_sets_a_models_own_settings_aside(tmp_path, capsys):
    folder = model_folder(tmp_path / "model", byte_level())

    def generated(*flags):
        arguments = "--prompt=the", "--seed=1", "--max-tokens=8", "--ignore-eos", "--json"
        assert main(["generate", str(folder), *arguments, *flags]) == 0
        return json.loads(capsys.readouterr().out)["token_ids"]

    plain = generated()
    edit(folder / "generation_config.json", do_sample=True, top_k=1)
    assert generated("--no-generation-config") == plain != generated()
