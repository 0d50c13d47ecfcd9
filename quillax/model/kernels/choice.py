"""Which kernel runs where."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from quillax import sharding
from quillax.config import Config, InferencePrecision, ModelConfig, Precision
from quillax.model.kernels import (
    attention_choice,
    bfloat16_activations,
    float8,
    int8,
    matmul,
    norm,
    vocabulary,
    xla_options,
)
from quillax.model.kernels.attention import Bias, Keys, Mask, Queries
from quillax.model.kernels.cross_entropy import Head, LossOptions
from quillax.model.kernels.hardware import Device
from quillax.model.kernels.matmul import Form
from quillax.model.kernels.vocabulary import Hidden, Ids
from quillax.sharding import AnyMesh

_TINY_MODEL_SIZE = 2**14
"""The most layers * width^2 that counts as tiny."""


@dataclass(frozen=True)
class Kernels:
    """How a model computes. The default is float32 on any device, with no sharding."""

    precision: InferencePrecision = "float32"
    platform: str = "cpu"
    has_cudnn: bool = False
    mesh: AnyMesh | None = None
    is_tiny: bool = False
    """The model takes about as long to compile as to use, so compile time matters most."""
    runs_once: bool = False
    """Its programs run once, so they are not worth optimising."""
    emulates_bfloat16: bool = False
    """The device has no bfloat16 matmul instructions."""
    float8: bool = False
    """For the blocks' linear layers. The head, attention and Muon keep `precision`."""
    deterministic: bool = False
    activations: Precision = "float32"
    """The type of the residual stream, and of all else that is stored between matmuls."""

    @classmethod
    def tuned(
        cls,
        model: ModelConfig,
        mesh: AnyMesh,
        device: Device,
        precision: InferencePrecision | None = None,
    ) -> "Kernels":
        """The fastest kernels for a model on a mesh of such devices."""
        precision = precision or device.precision
        # The options for tiny models are experimental, so they are kept to where they have run.
        is_tested_setup = mesh.size == 1 and precision == "float32"
        is_tiny = is_tested_setup and model.layers * model.width**2 <= _TINY_MODEL_SIZE
        return cls(precision, device.platform, device.has_cudnn, mesh, is_tiny)

    @classmethod
    def for_training(cls, config: Config, mesh: AnyMesh, device: Device) -> "Kernels":
        asked = config.train.precision
        kernels = cls.tuned(config.model, mesh, device, "bfloat16" if asked == "float8" else asked)
        # A CPU would only convert bfloat16 activations back, and no TPU has run them.
        has_bfloat16_activations = device.platform == "gpu" and kernels.precision == "bfloat16"
        return replace(
            kernels,
            float8=asked == "float8",
            deterministic=config.train.deterministic,
            activations="bfloat16" if has_bfloat16_activations else "float32",
        )

    @property
    def has_single_pass_loss(self) -> bool:
        """Whether training stores its logits in 16 bits, and skips the pass for their maximum."""
        return self.activations == "bfloat16"

    @property
    def logits_per_chunk(self) -> int:
        """How many logits the chunked cross-entropy holds at once."""
        if self.platform == "cpu":
            return 2**24
        return 2**30 if self.has_single_pass_loss else 2**28

    @property
    def max_unrolled_layers(self) -> int:
        """On a GPU, a scan copies every activation that it saves, so more layers are unrolled."""
        return 48 if self.platform == "gpu" else 12

    def describe(self, model: ModelConfig, length: int) -> str:
        """The choice for training on rows of this length, and why if it is not the fastest."""
        kind = attention_choice.describe(
            self.platform, self._unmet_flash_requirements(model, length)
        )
        matmuls = "float8 and bfloat16" if self.float8 else self.precision
        return f"{matmuls} matmuls, {kind}, chunked cross-entropy"

    def uses_flash(self, model: ModelConfig, length: int) -> bool:
        return not self._unmet_flash_requirements(model, length)

    def _unmet_flash_requirements(self, model: ModelConfig, length: int) -> list[str]:
        has_bias = model.positions in ("alibi", "relative")
        return attention_choice.unmet_flash_requirements(
            self, model.resolved_head_dim, (length,), has_bias=has_bias
        )

    def jit(self, function: Callable[..., Any], *, decodes: bool = False, **options: Any) -> Any:
        """`jax.jit` with this platform's compiler options, which only an outermost jit takes.

        `decodes` selects the options for generation, where a matmul has only a few rows.
        """
        compiler_options = xla_options.compiler_options(
            self.platform,
            tiny=self.is_tiny,
            once=self.runs_once,
            decodes=decodes,
            deterministic=self.deterministic,
        )
        return jax.jit(function, compiler_options=compiler_options, **options)

    @property
    def cache_type(self) -> str:
        return "float32" if self.precision == "float32" else "bfloat16"

    def cast_or_quantize(self, matrix: Array) -> Array | int8.Quantized:
        """A weight matrix in the inference precision."""
        return int8.quantized(matrix) if self.precision == "int8" else matrix.astype(self.precision)

    def matmul(
        self,
        a: Array,
        b: Array | int8.Quantized,
        form: Form = "mk,nk",
        *,
        float32_result: bool = False,
    ) -> Array:
        """By default `a @ b.T`, over the last two axes."""
        is_one_row = self.platform == "cpu" and form == "mk,nk" and a.shape[:-1] == (1,)
        if isinstance(b, int8.Quantized):
            if self.platform == "gpu":
                return int8.weight_only_linear(a, b)
            return int8.linear(a, b, matmul.matvec_on_cpu if is_one_row else matmul.int8)
        if is_one_row and b.dtype == self.precision:  # As `cast_or_quantize` leaves a weight.
            return matmul.matvec_on_cpu(a.astype(b.dtype), b)
        if self.precision == "float32" or self.falls_back_to_float32(a):
            return (matmul.float32_on_cpu if self.platform == "cpu" else matmul.float32)(a, b, form)
        if self.platform == "cpu":
            return matmul.bfloat16_on_cpu(a, b, form)
        return matmul.bfloat16(a, b, form, jnp.float32 if float32_result else jnp.bfloat16)

    def matmul_to_float32(self, a: Array, b: Array, /, form: Form = "mk,nk") -> Array:
        return self.matmul(a, b, form, float32_result=True)

    def linear(
        self,
        x: Float[Array, "... inputs"],
        weight: Float[Array, "outputs inputs"],
        *,
        float32_result: bool = False,
    ) -> Float[Array, "... outputs"]:
        multiply: Callable[[Array, Array], Array] = functools.partial(
            self.matmul, float32_result=float32_result
        )
        if self.float8 and not float32_result:
            multiply = float8.linear
        if self.splits_sequences:
            # Two split axes cannot merge into one without moving data.
            return jax.vmap(multiply, in_axes=(0, None))(x, weight)
        return multiply(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)

    def elementwise(self, function: Callable[..., Array], *inputs: Array) -> Array:
        """`function(*inputs)`, computed in float32 and stored as an activation."""
        if self.activations == "bfloat16":
            return bfloat16_activations.elementwise(function, *inputs)
        return function(*inputs)

    def norm(self, x: Array, gain: Array, bias: Array | None, epsilon: float) -> Array:
        """RMSNorm, or LayerNorm if there is a bias."""
        if self.activations == "bfloat16":
            return bfloat16_activations.norm(x.astype(jnp.bfloat16), gain, bias, epsilon)
        return norm.reference(x, gain, bias, epsilon)

    def add_bias(self, y: Array, bias: Array) -> Array:
        if self.activations == "bfloat16":
            return bfloat16_activations.add_bias(y, bias)
        return y + bias

    def attention(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, bias: Bias | None = None, *, cached: bool
    ) -> Queries:
        """Attend to the KV cache's keys, or else to keys in the same order as the queries."""
        return attention_choice.attend(self, q, k, v, mask, bias, cached=cached)

    def lookup(self, table: Float[Array, "vocabulary width"], ids: Ids) -> Hidden:
        return vocabulary.lookup(table, ids, self.mesh)

    def cross_entropy(
        self,
        hidden: Hidden,
        head: Head,
        targets: Ids,
        vocab_size: int,
        *,
        is_sparse: bool = False,
        smoothing: float = 0.0,
    ) -> Array:
        """The summed loss of the scored targets. With `is_sparse`, the others are skipped."""
        options = self._loss_options(vocab_size, hidden.shape[2])
        options = options._replace(is_sparse=is_sparse, smoothing=smoothing)
        if is_sparse:  # Smaller chunks let more of them be skipped.
            options = options._replace(logits_per_chunk=options.logits_per_chunk // 2)
        return vocabulary.summed_cross_entropy(hidden, head, targets, options, self.mesh)

    def log_probabilities(
        self, hidden: Hidden, head: Head, targets: Ids, vocab_size: int
    ) -> Float[Array, "batch sequence"]:
        """log softmax(logits)[target], and 0 where unscored. It never holds all the logits."""
        options = self._loss_options(vocab_size, hidden.shape[2])
        return vocabulary.log_probabilities(hidden, head, targets, options, self.mesh)

    def _loss_options(self, vocab_size: int, width: int) -> LossOptions:
        chunk = self.logits_per_chunk
        # Small chunks stay in a CPU's cache. But each one also reads and writes the head's whole
        # gradient, so they pay only if the head is small.
        if self.platform == "cpu" and vocab_size * width <= chunk // 4:
            chunk //= 4
        return LossOptions(
            vocab_size,
            self.matmul_to_float32,
            chunk,
            vocabulary_axis=vocabulary.mesh_axis(self.mesh),
            single_pass=self.has_single_pass_loss,
        )

    def falls_back_to_float32(self, rows: Array) -> bool:
        """Emulated bfloat16 pays only for a few rows, where reading the weights is the cost."""
        return self.emulates_bfloat16 and rows.shape[-2] > matmul.FEW_ROWS

    @property
    def splits_sequences(self) -> bool:
        return self.mesh is not None and sharding.shards(self.mesh, "sequence") > 1
