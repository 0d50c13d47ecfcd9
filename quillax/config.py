"""Every setting of a training run. Flags, TOML keys, help and checks all come from here."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from quillax.errors import InputError, suggest
from quillax.files import PathLike
from quillax.plugins import is_import_path
from quillax.presets import DEFAULT_PRESET, read_preset, read_settings_file
from quillax.settings import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    ProperFraction,
    Seed,
    Settings,
    Size,
    setting,
)
from quillax.sizes import batch_size_for, shape_for

Precision = Literal["float32", "bfloat16"]
InferencePrecision = Literal["float32", "bfloat16", "int8"]
Remat = Literal["none", "products", "full"]
Architecture = Literal["decoder", "encoder", "encoder-decoder"]
PositionScheme = Literal["rope", "alibi", "sinusoidal", "learned", "relative", "none"]
BUDGETS = ("steps", "tokens", "epochs", "flops")


@dataclass(frozen=True)
class ModelConfig(Settings):
    """The model's shape. The defaults are the Qwen3 architecture."""

    PREFIX = "model."

    architecture: Architecture = setting(
        "decoder", "Predict the next token, masked tokens, or a target from its source."
    )
    layers: Size = setting(4, "Transformer blocks. An encoder-decoder has this many of each.")
    width: Size = setting(256, "Size of the residual stream.")
    heads: Size = setting(4, "Query heads.")
    head_dim: Size | None = setting(None, "Size of each head. By default width / heads.")
    kv_heads: Size | None = setting(None, "Key and value heads. By default, one per query head.")
    context: Size = setting(256, "Longest sequence, in tokens.")
    window: Size | None = setting(None, "Tokens that each attends to, itself included, if not all.")
    global_every: Size | None = setting(None, "Every so many layers, one has no window.")
    mlp: Literal["swiglu", "gelu", "relu", "relu2"] = setting("swiglu", "Kind of MLP.")
    mlp_ratio: Positive | None = setting(
        None, "The MLP's hidden size over the width. By default 4, or about 8/3 for SwiGLU."
    )
    norm: Literal["rms", "layer"] = setting("rms", "RMSNorm or LayerNorm.")
    norm_place: Literal["pre", "post"] = setting(
        "pre", "Normalise each branch's input, or the sum after it."
    )
    norm_epsilon: Positive = setting(1e-6, "Added to the variance in every norm.")
    qk_norm: bool = setting(True, "Normalise each head's queries and keys.")
    embedding_norm: bool = setting(True, "Normalise embeddings, unless they are tied.")
    bias: Literal["none", "qkv", "attention", "all"] = setting(
        "none", "Which of the blocks' linear layers have a bias."
    )
    positions: PositionScheme = setting("rope", "How order is told.")
    relative_distance: Size = setting(16, "Relative positions tell distances apart up to this.")
    rope_base: Positive = setting(10_000.0, "Base of RoPE's wavelengths.")
    rope_factor: Positive = setting(1.0, "Stretches RoPE's wavelengths, to extend a context.")
    rope_bands: tuple[Positive, ...] = setting(
        (),
        "Two wavelengths, as in Llama 3: those below the first are not stretched, and those above "
        "the second are in full. By default all are.",
    )
    tie_embeddings: bool = setting(False, "Use the embedding matrix as the output head.")
    vocab_size: Size | None = setting(None, "Token ids in the model. By default, the tokenizer's.")
    dropout: ProperFraction = setting(0.0, "Dropout on the embeddings and each residual branch.")
    block: str | None = setting(None, "A block of your own, as my_package:Block.")
    lora_rank: Natural = setting(0, "Train only adapters of this rank on the blocks' matrices.")
    lora_alpha: Positive = setting(32.0, "An adapter's output is scaled by this over its rank.")

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def has_source(self) -> bool:
        return self.architecture == "encoder-decoder"

    @property
    def is_causal(self) -> bool:
        return self.architecture != "encoder"

    @property
    def has_absolute_positions(self) -> bool:
        return self.positions in ("learned", "sinusoidal")

    @property
    def rolls(self) -> bool:
        """Whether it can generate without limit, since no layer needs more than recent tokens."""
        is_windowed = all(self.window_of(layer) for layer in range(self.layers))
        is_unbounded = self.architecture == "decoder" and not self.has_absolute_positions
        return is_windowed and is_unbounded and (self.window or 0) <= self.context

    def window_of(self, layer: int) -> int | None:
        return None if self.global_every and (layer + 1) % self.global_every == 0 else self.window

    def require(self, what: str, *architectures: Architecture) -> None:
        if self.architecture not in architectures:
            raise InputError(
                f"{what} needs model.architecture {' or '.join(architectures)}, but this model "
                f"has {self.architecture}."
            )

    @property
    def normalises_embeddings(self) -> bool:
        return self.embedding_norm and not self.tie_embeddings

    def has_bias(self, layer: str) -> bool:
        inputs = ("query", "key", "value")
        biased = {"none": (), "qkv": inputs, "attention": (*inputs, "output")}
        return self.bias == "all" or layer in biased[self.bias]

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def hidden_width(self) -> int:
        if self.mlp_ratio:
            return max(1, round(self.mlp_ratio * self.width))
        # SwiGLU has three matrices, not two, so 8/3 keeps the count. It rounds up to 64s.
        return -(-self.width // 24) * 64 if self.mlp == "swiglu" else 4 * self.width

    def validate(self) -> None:
        if self.width % self.heads and not self.head_dim:
            raise InputError(
                f"model.width ({self.width}) must be a multiple of model.heads ({self.heads})."
            )
        if self.heads % self.key_heads:
            raise InputError(
                f"model.heads ({self.heads}) must be a multiple of "
                f"model.kv-heads ({self.kv_heads})."
            )
        if self.positions == "rope" and self.head_size % 2:
            raise InputError(
                f"RoPE needs an even head size, but model.width ({self.width}) / "
                f"model.heads ({self.heads}), or model.head-dim, is {self.head_size}."
            )
        if self.global_every and not self.window:
            raise InputError("model.global-every mixes layers with a window. Give model.window.")
        if (bands := self.rope_bands) and (len(bands) != 2 or bands[0] >= bands[1]):
            raise InputError("model.rope-bands takes two wavelengths, the shorter one first.")
        if self.block is not None and not is_import_path(self.block):
            raise InputError(f"model.block cannot be {self.block!r:.80}. Write my_package:Block.")
        if self.lora_rank > self.width:
            raise InputError(
                f"model.lora-rank ({self.lora_rank:,}) cannot exceed the width ({self.width:,})."
            )


@dataclass(frozen=True)
class DataConfig(Settings):
    """What to read, and how it becomes tokens."""

    PREFIX = "data."

    paths: tuple[str, ...] = setting((), "Files, folders, globs, URLs or prepared folders.")
    targets: tuple[str, ...] = setting(
        (), "For an encoder-decoder: a file for each path, with the target of each of its lines."
    )
    weights: tuple[Positive, ...] = setting(
        (), "Each path's share of the training tokens. By default the paths are one corpus."
    )
    tokenizer: str | None = setting(
        None,
        "bytes, a tiktoken name, a trained tokenizer's file, a prepared folder, or a model. "
        "By default the prepared data's, or else bytes.",
    )
    text_key: str = setting("text", "The field of JSON and Parquet records that holds the text.")
    encoding: str = setting("utf-8", "Encoding of files that have no byte-order mark.")
    validation: ProperFraction | str | None = setting(
        None, "A fraction to hold out, or a path. By default 5%, and at most 262,144 tokens."
    )
    validation_targets: str | None = setting(None, "The targets of the validation file's lines.")
    isolate_documents: bool = setting(False, "Stop attention at document borders in training.")

    @property
    def shares(self) -> list[float]:
        """Each source's share of the tokens."""
        return [weight / sum(self.weights) for weight in self.weights] or [1.0]

    def validate(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            raise InputError(
                f"data.encoding cannot be {self.encoding!r}. Use a name such as gbk or cp1252."
            ) from None
        if self.targets and len(self.targets) != len(self.paths):
            raise InputError(
                f"data.targets has {len(self.targets)} files for {len(self.paths)} paths. "
                "Give one for each."
            )
        if self.validation_targets and not isinstance(self.validation, str):
            raise InputError("data.validation-targets needs its sources, in data.validation.")
        if self.weights and self.paths and len(self.weights) != len(self.paths):
            raise InputError(
                f"data.weights has {len(self.weights)} values for {len(self.paths)} paths. "
                "Give one for each path, and quote globs so that each stays one path."
            )


@dataclass(frozen=True)
class TrainConfig(Settings):
    """How long to train, in what batches, and how often to report and save."""

    PREFIX = "train."

    steps: Count | None = setting(None, "Budget in optimizer steps. Give one budget.")
    tokens: Count | None = setting(None, "Budget in tokens.")
    epochs: Positive | None = setting(None, "Budget in passes over the data. With no budget, one.")
    flops: Positive | None = setting(None, "Budget in floating-point operations.")
    batch_size: Count = setting(32, "Sequences a step, over all devices.")
    sequence_length: Size | None = setting(
        None, "Tokens in each of them. By default the model's context, or what the chats need."
    )
    micro_batch_size: Count | None = setting(
        None, "Sequences a device holds at once. By default, as many as fit."
    )
    seed: Seed = setting(0, "Decides the initial weights, the data order and dropout.")
    precision: Literal[Precision, "float8"] | None = setting(
        None, "Type of matrix products. By default bfloat16 where the hardware has it."
    )
    deterministic: bool = setting(
        False, "On a GPU, give up some speed for the same bits each time."
    )
    remat: Remat | None = setting(
        None,
        "What a block recomputes in the backward pass: nothing, all but its matrix products, or "
        "everything. By default the least that fits.",
    )
    label_smoothing: ProperFraction = setting(
        0.0, "The share of each training target that is spread over the whole vocabulary."
    )
    embeddings_from: str | None = setting(
        None, "A model whose tokenizer and embeddings a new one starts with."
    )
    skip_batches: tuple[str, ...] = setting((), "Batches to leave out, such as 4100-4200.")
    log_every: Count = setting(10, "Steps between rows of metrics.jsonl.")
    eval_every: Count = setting(1000, "Steps between validations. The last step always has one.")
    eval_contexts: tuple[Size, ...] = setting((), "At the end, also validate at these contexts.")
    save_every: Count = setting(1000, "Steps between checkpoints. The last step always has one.")
    save_minutes: Positive = setting(30.0, "Also save when this long has passed without a save.")
    keep: Count = setting(3, "How many of the newest checkpoints to keep.")
    keep_every: Count | None = setting(None, "Also save and keep each multiple of this step.")
    tensorboard: str | None = setting(None, "A folder for TensorBoard's events.")
    wandb: str | None = setting(None, "A Weights & Biases project to log to.")
    profile: str | None = setting(None, "A folder for a profiler trace of three early steps.")

    @functools.cached_property
    def skipped_ranges(self) -> list[range]:
        spans = []
        for text in self.skip_batches:
            match = re.fullmatch(r"([1-9][0-9]{0,14})(?:-([0-9]{1,15}))?", text)
            span = match and range(int(match[1]), int(match[2] or match[1]) + 1)
            if not span:
                raise InputError(f"train.skip-batches cannot be {text!r}. Write 4100 or 4100-4200.")
            spans.append(span)
        spans.sort(key=lambda span: span.start)
        if any(a.stop > b.start for a, b in itertools.pairwise(spans)):
            raise InputError(
                f"The ranges in train.skip-batches overlap: {list(self.skip_batches)}."
            )
        return spans

    def saves_at(self, step: int) -> bool:
        return step % self.save_every == 0 or step % (self.keep_every or self.save_every) == 0

    def validate(self) -> None:
        _ = self.skipped_ranges
        given = [f"train.{name}" for name in BUDGETS if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(f"Give one budget, not {' and '.join(given)}.")


@dataclass(frozen=True)
class OptimizerConfig(Settings):
    """The update rule and its schedule."""

    PREFIX = "optimizer."

    name: str = setting("muon", "muon or adamw for hidden matrices, or my_package:make_optimizer.")
    learning_rate: Positive | None = setting(
        None,
        "Peak rate of hidden matrices at width 256; other groups scale with it. "
        "By default 0.02 for Muon and 0.002 for others.",
    )
    width_scaled: bool = setting(
        True, "Scale rates with the width, so that they transfer. Off, AdamW's are all equal."
    )
    weight_decay: NonNegative = setting(0.0, "Matrices shrink by this times the rate each step.")
    momentum: ProperFraction = setting(0.9, "Muon's momentum.")
    beta1: ProperFraction | None = setting(
        None, "Adam's first beta. By default 0.8 beside Muon, and else 0.9."
    )
    beta2: ProperFraction = setting(0.95, "Adam's second beta.")
    clip: NonNegative = setting(1.0, "Largest gradient norm. 0 turns clipping off.")
    schedule: Literal["wsd", "cosine"] = setting("wsd", "Warmup-stable-decay, or cosine.")
    warmup: Fraction = setting(0.01, "Share of the steps in which the rate rises.")
    decay: Fraction = setting(0.6, "Share of the steps in which wsd's rate falls.")
    final_rate: Fraction = setting(0.0, "Where the schedule ends, as a share of the peak.")
    freeze_embeddings: bool = setting(False, "Leave the token embeddings as they start.")

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (0.02 if self.name == "muon" else 0.002)

    @property
    def first_beta(self) -> float:
        return (0.8 if self.name == "muon" else 0.9) if self.beta1 is None else self.beta1

    def without_schedule(self) -> "OptimizerConfig":
        """The part that is compiled into a step. The rest are its arguments."""
        arguments = ("learning_rate", "weight_decay", "schedule", "warmup", "decay", "final_rate")
        return dataclasses.replace(
            self, **{key: getattr(OptimizerConfig, key) for key in arguments}
        )

    def validate(self) -> None:
        if self.name not in ("muon", "adamw") and not is_import_path(self.name):
            advice = suggest(self.name, ["muon", "adamw"], "Choose muon, adamw or my_package:name.")
            raise InputError(f"optimizer.name cannot be {self.name!r:.80}. {advice}")


@dataclass(frozen=True)
class MeshConfig(Settings):
    """How devices share the work."""

    PREFIX = "mesh."

    data: Size | None = setting(None, "Copies of the model. By default, all devices left over.")
    fsdp: Size = setting(1, "Devices that split the batch, the weights and the optimizer state.")
    context: Size = setting(1, "Devices that split each sequence.")
    tensor: Size = setting(1, "Devices that split the heads, the MLP and the vocabulary.")


@dataclass(frozen=True)
class ClusterConfig(Settings):
    """How this process finds the job's others. Under Slurm's srun it needs none of these."""

    coordinator: str | None = setting(None, "HOST:PORT of process 0.")
    num_processes: Count | None = setting(None, "Processes in the job. 1 ignores Slurm.")
    process_id: Natural | None = setting(None, "This one's number, from 0.")
    detect_cluster: bool = setting(False, "Let JAX look for a TPU pod, Kubernetes or Open MPI.")
    peer_timeout: Count = setting(100, "Seconds of silence after which a peer counts as dead.")

    def validate(self) -> None:
        given = (self.coordinator, self.num_processes, self.process_id)
        if None in given and given not in [(None, None, None), (None, 1, None)]:
            raise InputError("Give --coordinator, --num-processes and --process-id together.")
        if self.coordinator is not None and not re.fullmatch(r".+:\d+", self.coordinator):
            raise InputError(f"coordinator cannot be {self.coordinator!r}. Write HOST:PORT.")
        if (self.process_id or 0) >= (self.num_processes or 1):
            raise InputError(f"process-id must be below num-processes ({self.num_processes}).")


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
        rate_is_for: str | None = self.optimizer.name
        sizes_batch = False
        for layer in layers:
            batch_is_given = False
            for section, table in layer.items():
                if section not in SECTIONS:
                    raise InputError(f"Unknown section {section}. {suggest(section, SECTIONS)}")
                if not isinstance(table, Mapping):
                    raise InputError(f"{section} must be a table of settings: [{section}].")
                changes = {key.replace("-", "_"): value for key, value in table.items()}
                if any(changes.get(budget) is not None for budget in BUDGETS):
                    changes = dict.fromkeys(BUDGETS & merged[section].keys()) | changes
                if section == "model" and "size" in changes:
                    changes, sizes_batch = shape_for(changes.pop("size")) | changes, True
                batch_is_given |= "batch_size" in changes
                if "learning_rate" in changes:
                    rate_is_for = changes.get("name")
                merged[section] |= changes
            sizes_batch &= not batch_is_given
        if rate_is_for not in (None, merged["optimizer"]["name"]):
            merged["optimizer"]["learning_rate"] = None
        config = Config(**{name: SECTIONS[name].from_keys(merged[name]) for name in SECTIONS})
        if sizes_batch:
            rows = batch_size_for(config.model.width, config.row_length)
            return config.updated({"train": {"batch_size": rows}})
        return config

    def resolved(self) -> "Config":
        """With derived values written out, so that a run outlives a change of defaults."""
        model = self.model
        return self.updated(
            {
                "model": {
                    "kv_heads": model.key_heads,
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
