import dataclasses
import shutil
from pathlib import Path

from quillax.data.reading import sources
from quillax.saved.run_folder import RunFolder
from quillax.train.preflight import Preflight

STORED = Path(__file__).parents[1] / "stored" / "version-1"


def test_a_branch_keeps_its_parents_rules_however_the_path_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    parent = RunFolder("run")
    run = parent.read()
    config = run.config.updated({"data": {"paths": "data"}})
    parent.write(dataclasses.replace(run, config=config))  # The record's path is now absolute.

    def rules(path):
        return Preflight(config.updated({"data": {"paths": path}}), "branch", "run", 6).data_rules

    assert (rules("data"), rules(tmp_path / "copy/data")) == (1, 1)
    assert rules("other") == sources.RULES != 1
