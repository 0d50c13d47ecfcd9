"""A run's settings, and how layers of them combine. Each section has a module here."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quillax.common.files import PathLike
from quillax.config.data import DataConfig
from quillax.config.devices import ClusterConfig, MeshConfig
from quillax.config.model import ModelConfig
from quillax.config.optimizer import OptimizerConfig
from quillax.config.sizes import batch_size_for, shape_for
from quillax.config.train import BUDGETS, InferencePrecision, Precision, Remat, TrainConfig
from quillax.errors import InputError, suggest
from quillax.presets import DEFAULT_PRESET, read_preset, read_settings_file

__all__ = [
    "BUDGETS",
    "SECTIONS",
    "ClusterConfig",
    "Config",
    "DataConfig",
    "InferencePrecision",
    "MeshConfig",
    "ModelConfig",
    "OptimizerConfig",
    "Precision",
    "Remat",
    "TrainConfig",
]


@dataclass(frozen=True)
class Config:
    """All settings of a run."""

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)

    def __post_init__(self) -> None:
        if self.row_length > self.model.context:
            raise InputError(
                f"train.sequence-length ({self.row_length:,}) cannot exceed model.context "
                f"({self.model.context:,})."
            )
        if any(context % self.mesh.context for context in self.train.eval_contexts):
            raise InputError("Each of train.eval-contexts must be a multiple of mesh.context.")

    @property
    def row_length(self) -> int:
        return self.train.sequence_length or self.model.context

    @classmethod
    def from_preset(cls, name: str = DEFAULT_PRESET, **sections: Mapping[str, Any]) -> "Config":
        """A preset with changes, as in `from_preset("small", train={"steps": 100})`."""
        return cls().updated(*read_preset(name), sections)

    @classmethod
    def from_toml(
        cls, path: PathLike, preset: str = DEFAULT_PRESET, **sections: Mapping[str, Any]
    ) -> "Config":
        """A preset, overridden by a TOML file, overridden by `sections`."""
        return cls().updated(*read_preset(preset), read_settings_file(path), sections)

    def updated(self, *layers: Mapping[str, Any]) -> "Config":
        """A copy with each `{section: {key: value}}` applied in turn, and checked at the end.

        A new budget replaces the old one. A rate that was given together with an optimizer's
        name does not carry over to another optimizer. `model.size` stands for several settings,
        and yields to any of them that comes with it or after it.
        """
        merged = self.to_dict()
        # None means that the rate came without an optimizer's name, and so suits any.
        rate_was_set_for: str | None = self.optimizer.name
        derive_batch_size = False
        for layer in layers:
            sets_batch = False
            for section, table in layer.items():
                if section not in SECTIONS:
                    raise InputError(f"Unknown section {section}. {suggest(section, SECTIONS)}")
                if not isinstance(table, Mapping):
                    raise InputError(f"{section} must be a table of settings: [{section}].")
                changes = {key.replace("-", "_"): value for key, value in table.items()}
                if any(changes.get(budget) is not None for budget in BUDGETS):
                    cleared = {budget: None for budget in BUDGETS if budget in merged[section]}
                    changes = cleared | changes
                if section == "model" and "size" in changes:
                    shape = shape_for(changes.pop("size"))
                    changes = shape | changes
                    derive_batch_size = True
                if "batch_size" in changes:
                    sets_batch = True
                if "learning_rate" in changes:
                    rate_was_set_for = changes.get("name")
                merged[section] |= changes
            if sets_batch:
                derive_batch_size = False
        if rate_was_set_for not in (None, merged["optimizer"]["name"]):
            merged["optimizer"]["learning_rate"] = None
        config = Config(**{name: SECTIONS[name].from_keys(merged[name]) for name in SECTIONS})
        if derive_batch_size:
            rows = batch_size_for(config.model.width, config.row_length)
            return config.updated({"train": {"batch_size": rows}})
        return config

    def resolved(self) -> "Config":
        """With derived values written out, so that a run outlives a change of defaults."""
        model = self.model
        return self.updated(
            {
                "model": {
                    "kv_heads": model.resolved_kv_heads,
                    "mlp_ratio": model.hidden_width / model.width,
                },
                "optimizer": {
                    "learning_rate": self.optimizer.peak_rate,
                    "beta1": self.optimizer.first_beta,
                },
            }
        )

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return dataclasses.asdict(self)


SECTIONS: dict[str, Any] = {section.name: section.type for section in dataclasses.fields(Config)}
