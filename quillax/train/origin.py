"""Starting from another run: from its weights, or as a branch that carries on from a step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quillax.config import Config
from quillax.data.corpus import Corpus
from quillax.data.position import Position
from quillax.errors import InputError
from quillax.files import PathLike
from quillax.saved.run_folder import Origin, Run, RunFolder
from quillax.train import resume


def inherited(parent: PathLike, run_dir: PathLike, *layers: Mapping[str, Any]) -> Config:
    """The parent's settings, with changes. Once the new run exists, the parent is not needed."""
    config = (RunFolder(run_dir).existing_run() or RunFolder(parent).read()).config
    if any("paths" in layer.get("data", ()) for layer in layers):
        layers = ({"data": {"weights": ()}}, *layers)
    # These name the parent's own folders.
    return config.updated({"train": {"tensorboard": None, "profile": None}}, *layers)


@dataclass(frozen=True)
class Parent:
    run: Run
    origin: Origin

    @classmethod
    def at(cls, location: PathLike, step: int | None) -> "Parent":
        folder = RunFolder(location)
        run = folder.read()
        return cls(run, Origin(str(folder.path), folder.require_step(step), step is not None))

    def checked(self, config: Config) -> Config:
        """`config`, if the parent's checkpoint fits it."""
        fixed = {"model": set(config.to_dict()["model"]) - {"dropout"}}
        if self.origin.is_branch:
            fixed |= {"optimizer": {"name"}, "train": {"batch_size"}}
            resume.check_same_past(config, self.run, self.origin.step)
        elif config.model.positions != "learned":
            fixed["model"] -= {"context", "rope_base"}
        config, changes = resume.compared(config, self.run.config, fixed)
        if changes:
            raise InputError(f"These cannot differ from {self.origin.run}: {changes}.")
        return config

    def position(self, config: Config, corpus: Corpus) -> Position:
        """Each source goes on where the parent left it, whatever the new weights."""
        old, history = self.run.config, self.run.history
        if not self.origin.is_branch:
            return Position()
        if (old.data.shares, history.source_fingerprints) == (
            config.data.shares,
            corpus.fingerprints,
        ):
            return history.position
        return history.position.after(self.origin.step, old, history.source_fingerprints)
