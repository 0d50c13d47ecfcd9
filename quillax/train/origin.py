"""Starting from another model: from its weights, or as a branch that carries on from a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from quillax.common import hub
from quillax.common.files import PathLike
from quillax.common.plugins import Allowed, check_allowed
from quillax.config import Config, DataConfig
from quillax.data.batching.position import Position
from quillax.data.corpus import Corpus
from quillax.data.reading.conversations import holds_chats
from quillax.errors import InputError
from quillax.interop.stored import ImportedModel, StoredModel, TrainedModel, open_model
from quillax.presets import read_preset
from quillax.saved.run_folder import Origin, Ramp, Run, RunFolder
from quillax.train import resume
from quillax.train.recorded_data import check_user_gave, recorded_corpus, recorded_only_locations
from quillax.train.schedule import branch_ramp

FINETUNING_SEQUENCE_LENGTH = 1024
# AdamW's rates for fine-tuning.
RATE_TIMES_WIDTH = 0.06  # Without muP, the rate is this over the model's width.
WIDTH_SCALED_RATE = 5e-4  # With muP, the optimizer allows for the width itself.
LORA_RATE = 5e-4

# The model's settings that may differ from those of the parent whose weights it takes.
_MAY_CHANGE = {"dropout", "lora_rank", "lora_alpha", "context", "window", "global_every"}
_MAY_CHANGE |= {"rope_base", "rope_factor", "rope_bands"}
_PLUGIN_SETTINGS = (
    ("model", "block"),
    ("model", "pattern"),
    ("model", "feed_forward"),
    ("optimizer", "name"),
    ("train", "objective"),
)


def inherited(
    parent: PathLike, run_dir: PathLike, *overrides: Mapping[str, Any], allow_plugin: Allowed = ()
) -> Config:
    """The parent's settings, then `overrides`. Once the new run exists, its own are used."""
    existing = RunFolder(run_dir).existing_run()
    if not existing and hub.is_hugging_face(parent):
        return finetuning(parent, run_dir, *overrides)  # It has no training settings.
    run = existing or RunFolder(parent).read()
    allowed = _allowed_plugins(allow_plugin, overrides)
    for name in _plugin_names(run.config.to_dict()):
        check_allowed(name, allowed, run_dir if existing else parent)
    user_keys = {
        key.replace("-", "_") for override in overrides for key in override.get("data", ())
    }
    # New files must not inherit the mixture weights or target files that went with the old ones.
    if "paths" in user_keys:
        overrides = ({"data": {"weights": (), "targets": ()}}, *overrides)
    if "validation" in user_keys:
        overrides = ({"data": {"validation_targets": None}}, *overrides)
    # Only the user's own settings say where anything is written or sent.
    no_outputs = {"train": dict.fromkeys(("tensorboard", "profile", "wandb"))}
    config = run.config.updated(no_outputs, *overrides)
    recorded_only = recorded_only_locations(config.data, user_keys)
    if existing:
        check_user_gave(recorded_only, run_dir, parent)
    elif recorded_only:
        recorded_corpus(run)  # Raises unless those files hold the data that the parent read.
    return config


def finetuning(
    parent: PathLike, run_dir: PathLike, *overrides: Mapping[str, Any], allow_plugin: Allowed = ()
) -> Config:
    """The parent's model and tokenizer, the finetune preset, and then `overrides`."""
    if RunFolder(run_dir).existing_run():
        return inherited(parent, run_dir, *overrides, allow_plugin=allow_plugin)
    stored = open_model(parent, allow_plugin=_allowed_plugins(allow_plugin, overrides))
    base = Config(stored.config.model, DataConfig(tokenizer=stored.location))
    overrides = *read_preset("finetune"), *overrides
    requested = base.updated(*overrides)

    parent_uses_mup = isinstance(stored, TrainedModel) and stored.config.optimizer.width_scaled
    optimizer: dict[str, Any] = {"width_scaled": parent_uses_mup and not requested.model.lora_rank}
    if requested.optimizer.name == "adamw":
        rate = WIDTH_SCALED_RATE if parent_uses_mup else RATE_TIMES_WIDTH / requested.model.width
        optimizer["learning_rate"] = LORA_RATE if requested.model.lora_rank else rate
    is_chat = bool(requested.data.paths) and holds_chats(requested.data.paths, requested.data)
    is_text = not (is_chat or requested.model.has_source)
    length = min(requested.model.context, FINETUNING_SEQUENCE_LENGTH) if is_text else None
    return base.updated({"optimizer": optimizer, "train": {"sequence_length": length}}, *overrides)


def _plugin_names(settings: Mapping[str, Any]) -> list[Any]:
    """The values of the settings that can name a plug-in."""
    names: list[Any] = []
    for section, key in _PLUGIN_SETTINGS:
        table = settings.get(section, {})
        value = table.get(key, table.get(key.replace("_", "-")))
        names += value if isinstance(value, list | tuple) else [value]
    return names


def _allowed_plugins(allowed: Allowed, overrides: Sequence[Mapping[str, Any]]) -> list[Any]:
    """A plug-in that the user's own settings name needs no --allow-plugin."""
    from_settings = [name for override in overrides for name in _plugin_names(override)]
    return from_settings + ([allowed] if isinstance(allowed, str) else list(allowed))


@dataclass(frozen=True)
class Parent:
    """The model that `--from` names, and which of its checkpoints a new run starts from."""

    stored: StoredModel
    origin: Origin

    @classmethod
    def at(cls, location: PathLike, step: int | None, config: Config) -> "Parent":
        stored = open_model(location, allow_plugin=config.model.plugins)
        if isinstance(stored, TrainedModel):
            saved_step = stored.folder.require_step(step)
            return cls(stored, Origin(stored.location, saved_step, is_branch=step is not None))
        if step is not None:
            raise InputError(f"--from-step needs a Quillax run, and {location} is not one.")
        assert isinstance(stored, ImportedModel)
        _ = stored.tensors  # Damaged weights are refused before the run is written.
        return cls(stored, Origin(stored.location, 0, is_branch=False))

    @property
    def branched_run(self) -> Run | None:
        """The parent's run, if the new one is a branch of it."""
        if self.origin.is_branch and isinstance(self.stored, TrainedModel):
            return self.stored.run
        return None

    def check_config(self, config: Config) -> Config:
        """`config` with unset values from the parent. Raises if the checkpoint does not fit it."""
        old = self.stored.config
        fixed = {"model": set(config.to_dict()["model"]) - {"dropout"}}
        if branched_run := self.branched_run:
            old = branched_run.config
            fixed["optimizer"] = {"name", "freeze_embeddings"}
            fixed["train"] = {"batch_size", "sequence_length"}
            resume.check_past_skips_unchanged(config, branched_run, self.origin.step)
        else:
            fixed["model"] -= _MAY_CHANGE
            if config.model.positions == "learned" and config.model.context > old.model.context:
                fixed["model"].add("context")
        config, changes = resume.fill_and_diff(config, old, fixed)
        if changes:
            raise InputError(f"These cannot differ from {self.origin.run}: {changes}.")
        return config

    def position(self, config: Config, corpus: Corpus) -> Position:
        """Where the new run starts in its data: how many examples of each source were read.

        Each source goes on where the parent left it, even if the mixture changes.
        """
        if not isinstance(self.stored, TrainedModel):
            return Position()
        old, history = self.stored.run.config, self.stored.run.history
        if not history.source_fingerprints:  # There is no record of which sources it read.
            return Position()
        is_same_order = (old.row_length, old.train.seed) == (config.row_length, config.train.seed)
        is_same_mixture = (
            old.data.shares == config.data.shares
            and history.source_fingerprints == corpus.fingerprints
        )
        if self.origin.is_branch and is_same_order and is_same_mixture:
            return history.position  # The parent's sequence of batches simply continues.
        # Otherwise a new mixture begins, after the examples that the parent read of each source.
        position = history.position.after(self.origin.step, old, history.source_fingerprints)
        if not is_same_order:
            # Those counts hold only for the parent's row length and seed. So file them under that
            # shuffle order, and count the new order from 0.
            position = position.with_counts_archived(old)
        if self.origin.is_branch:
            return position
        return structs.replace(position, batches=0)  # A new run counts its steps from 0.

    def ramp(self, config: Config, steps: int) -> Ramp | None:
        """What keeps a branch's learning rate continuous."""
        if not (branched_run := self.branched_run):
            return None
        return branch_ramp(
            self.origin.step,
            config.optimizer,
            steps,
            parent=branched_run.config.optimizer,
            parent_steps=branched_run.steps,
            parent_ramp=branched_run.history.ramp,
        )


def open_embedding_source(config: Config) -> StoredModel:
    """The model that `train.embeddings_from` names, if its width fits."""
    source = open_model(str(config.train.embeddings_from), allow_plugin=config.model.plugins)
    if (width := source.config.model.width) != config.model.width:
        raise InputError(
            f"The embeddings of {config.train.embeddings_from} have width {width}, but "
            f"model.width is {config.model.width}. Give --model.width {width}."
        )
    return source
