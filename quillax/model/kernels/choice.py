"""Which kernel runs where."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from quillax import sharding
from quillax.batch import UNSCORED
from quillax.config import Config, InferencePrecision, ModelConfig, Precision
from quillax.model.kernels import (
    attention,
    bfloat16_activations,
    cross_entropy,
    flash,
    float8,
    int8,
    log_probabilities,
    matmul,
    norm,
    runtime,
)
from quillax.model.kernels.attention import Bias, Keys, Mask, Places, Queries
from quillax.model.kernels.cross_entropy import Head, Recipe
from quillax.model.kernels.hardware import Device
from quillax.model.kernels.matmul import Form
from quillax.sharding import AnyMesh

_FLASH = {
    "gpu": (
        "cuDNN flash",
        "an NVIDIA Ampere GPU or later, bfloat16, a head size that is a multiple of 8 up to 128",
    ),
    "tpu": ("splash", "bfloat16, rows that are a multiple of 128 tokens, no mesh.context"),
}


@dataclass(frozen=True)
class Kernels:
    """How a model computes. The default is float32 on any device, with no sharding."""

    precision: InferencePrecision = "float32"
    platform: str = "cpu"
    has_cudnn: bool = False
    mesh: AnyMesh | None = None
    tiny: bool = False
    """The model takes about as long to compile as to use."""
    once: bool = False
    """Its programs run once, so they are not worth optimising."""
    emulates_bfloat16: bool = False
    """The device has no such products, so they pay only where reading memory is the cost."""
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
        tried = mesh.size == 1 and precision == "float32"
        is_tiny = tried and model.layers * model.width**2 <= 2**14
        return cls(precision, device.platform, device.has_cudnn, mesh, is_tiny)

    @classmethod
    def for_training(cls, config: Config, mesh: AnyMesh, device: Device) -> "Kernels":
        asked = config.train.precision
        kernels = cls.tuned(config.model, mesh, device, "bfloat16" if asked == "float8" else asked)
        # A CPU would only convert bfloat16 activations back, and no TPU has run them.
        is_narrow = device.platform == "gpu" and kernels.precision == "bfloat16"
        return replace(
            kernels,
            float8=asked == "float8",
            deterministic=config.train.deterministic,
            activations="bfloat16" if is_narrow else "float32",
        )

    @property
    def reads_logits_once(self) -> bool:
        return self.activations == "bfloat16"

    @property
    def logits_per_chunk(self) -> int:
        if self.platform == "cpu":
            return 2**24
        return 2**30 if self.reads_logits_once else 2**28

    @property
    def most_unrolled_layers(self) -> int:
        """On a GPU, a scan copies every activation that it saves, so more layers are unrolled."""
        return 48 if self.platform == "gpu" else 12

    def describe(self, model: ModelConfig, length: int) -> str:
        """The choice for training on rows of this length, and why if it is not the fastest."""
        fast, needs = _FLASH.get(self.platform, (None, None))
        if self.uses_flash(model, length):
            kind = f"{fast} attention"
        elif fast:
            kind = f"XLA attention ({fast} is faster, but needs {needs}, and no bias by distance)"
        else:
            kind = "blocked XLA attention"
        products = "float8 and bfloat16" if self.float8 else self.precision
        return f"{products} products, {kind}, chunked cross-entropy"

    def jit(self, function: Callable[..., Any], *, decodes: bool = False, **options: Any) -> Any:
        """`jax.jit` with this platform's compiler options, which only an outermost jit takes."""
        tuning = runtime.compiler_options(
            self.platform,
            tiny=self.tiny,
            once=self.once,
            decodes=decodes,
            deterministic=self.deterministic,
        )
        return jax.jit(function, compiler_options=tuning, **options)

    @property
    def cache_type(self) -> str:
        return "float32" if self.precision == "float32" else "bfloat16"

    def prepared(self, matrix: Array) -> Array | int8.Quantized:
        """A weight that will not change again, as `matmul` takes it best."""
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
        streams = self.platform == "cpu" and form == "mk,nk" and a.shape[:-1] == (1,)
        if isinstance(b, int8.Quantized):
            if self.platform == "gpu":
                return int8.weight_only_product(a, b)
            return int8.product(a, b, matmul.streamed if streams else matmul.integers)
        if streams and b.dtype == self.precision:  # As `prepared` leaves a weight.
            return matmul.streamed(a.astype(b.dtype), b)
        if self.precision == "float32" or self._widens(a):
            return (matmul.float32_on_cpu if self.platform == "cpu" else matmul.float32)(a, b, form)
        if self.platform == "cpu":
            return matmul.bfloat16_on_cpu(a, b, form)
        return matmul.bfloat16(a, b, form, jnp.float32 if float32_result else jnp.bfloat16)

    def linear(
        self,
        x: Float[Array, "... inputs"],
        weight: Float[Array, "outputs inputs"],
        *,
        float32_result: bool = False,
    ) -> Float[Array, "... outputs"]:
        product: Any = functools.partial(self.matmul, float32_result=float32_result)
        if self.float8 and not float32_result:
            product = float8.product
        if self._splits_rows:
            # Two split axes cannot merge into one without moving data.
            return jax.vmap(product, in_axes=(0, None))(x, weight)
        return product(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)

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

    def lookup(
        self, table: Float[Array, "vocabulary width"], ids: Int[Array, "batch sequence"]
    ) -> Float[Array, "batch sequence width"]:
        """`table[ids]`. By itself, the compiler would gather the whole batch everywhere."""
        split = self.mesh is not None and sharding.shards(self.mesh, "vocabulary") > 1
        axis = sharding.PLACEMENT["vocabulary"]

        def rows(table: Array, ids: Array) -> Array:
            if not split:
                return table[ids]
            own = table.at[ids - jax.lax.axis_index(axis) * len(table)]
            found = own.get(mode="fill", fill_value=0, wrap_negative_indices=False)
            return jax.lax.psum_scatter(found, axis, scatter_dimension=2, tiled=True)

        inputs = sharding.spec("vocabulary"), sharding.spec("batch", "sequence")
        outputs = sharding.spec("batch", "sequence", "features")
        return sharding.per_device(rows, self.mesh, inputs, outputs)(table, ids)

    def attention(
        self, q: Queries, k: Keys, v: Keys, mask: Mask, bias: Bias | None = None, *, cached: bool
    ) -> Queries:
        """Attend to a cache's keys, or else to keys in the same order as the queries."""
        product = functools.partial(self.matmul, float32_result=True)
        is_split, is_unbiased = self._splits_rows, not cached and bias is None
        has_flash = is_unbiased and self._flashes(q.shape[3], q.shape[2], k.shape[2])
        has_cudnn = has_flash and self.has_cudnn
        plain = functools.partial(attention.reference, matmul=product, cached=cached)

        def attend(q: Queries, k: Keys, v: Keys, mask: Mask, bias: Bias | None) -> Queries:
            if cached:
                return plain(q, k, v.astype(jnp.float32) if self._widens(q) else v, mask, bias)
            if has_flash and self.platform == "tpu" and mask.queries.trunks is None:
                return flash.splash(q, k, v, mask)
            # cuDNN has no window that looks ahead.
            if has_cudnn and mask.is_plain and not is_split and (mask.is_causal or not mask.window):
                return flash.cudnn(q, k, v, mask, implied=True)
            # cuDNN's backward pass with a mask needs even lengths.
            kernel: Any = flash.cudnn if has_cudnn and q.shape[2] % 2 == 0 else plain
            if attention.is_narrow(mask):
                piece = jax.lax.axis_index(sharding.PLACEMENT["sequence"]) if is_split else 0
                return attention.banded(kernel, q, k, v, mask, bias, piece * q.shape[2])
            if mask.is_causal and kernel is plain and not is_split:
                return attention.blocked(kernel, q, k, v, mask, bias)
            return kernel(q, k, v, mask, bias)

        def placed(places: Places, axis: str | None) -> Places:
            return jax.tree.map(
                lambda x: sharding.spec("batch" if len(x) > 1 else None, axis), places
            )

        # Queries stay split along the sequence, and each device gathers all keys and values.
        queries = sharding.spec("batch", "heads", "sequence")
        keys = sharding.spec("batch", "heads")
        masks = replace(
            mask, queries=placed(mask.queries, "sequence"), keys=placed(mask.keys, None)
        )
        inputs = queries, keys, keys, masks, queries
        return sharding.per_device(attend, self.mesh, inputs, queries)(q, k, v, mask, bias)

    def cross_entropy(
        self,
        hidden: Float[Array, "batch sequence width"],
        head: Head,
        targets: Int[Array, "batch sequence"],
        vocab_size: int,
        *,
        is_sparse: bool = False,
        smoothing: float = 0.0,
    ) -> Array:
        """The summed loss of the scored targets. If few may be, the others cost nothing."""
        recipe = self._head_recipe(vocab_size, hidden.shape[2])
        recipe = recipe._replace(is_sparse=is_sparse, smoothing=smoothing)
        if is_sparse:  # Smaller chunks let more of them be skipped.
            recipe = recipe._replace(logits_per_chunk=recipe.logits_per_chunk // 2)

        def total(hidden: Array, head: Array, targets: Array) -> Array:
            hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1)
            if is_sparse:
                order = jnp.argsort(targets == UNSCORED)
                hidden, targets = hidden[order], targets[order]
            return cross_entropy.chunked(hidden, head, targets, recipe).reshape(1, 1, 1)

        return self._per_head_shard(total)(hidden, head, targets).sum()

    def log_probabilities(
        self,
        hidden: Float[Array, "batch sequence width"],
        head: Head,
        targets: Int[Array, "batch sequence"],
        vocab_size: int,
    ) -> Float[Array, "batch sequence"]:
        """log softmax(logits)[target], and 0 where unscored. It never holds all the logits."""
        recipe = self._head_recipe(vocab_size, hidden.shape[2])

        def terms(hidden: Array, head: Array, targets: Array) -> tuple[Array, ...]:
            tokens = hidden.reshape(-1, hidden.shape[-1])
            found = log_probabilities.partial_terms(tokens, head, targets.ravel(), recipe)
            return tuple(term.reshape(*targets.shape, 1) for term in found)

        picked, normalisers = self._per_head_shard(terms)(hidden, head, targets)
        values = picked.sum(axis=2) - jax.nn.logsumexp(normalisers, axis=2)
        return jnp.where(targets == UNSCORED, 0, values)

    def _head_recipe(self, vocab_size: int, width: int) -> Recipe:
        is_split = self.mesh is not None and sharding.shards(self.mesh, "vocabulary") > 1
        chunk = self.logits_per_chunk
        # On a CPU small chunks stay in its cache, but each also passes over the head's gradient.
        if self.platform == "cpu" and vocab_size * width <= chunk // 4:
            chunk //= 4
        return Recipe(
            vocab_size,
            functools.partial(self.matmul, float32_result=True),
            chunk,
            vocabulary_axis=sharding.PLACEMENT["vocabulary"] if is_split else None,
            single_pass=self.reads_logits_once,
        )

    def _per_head_shard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Run a function of hidden states, the head and targets on each device's own piece."""
        tokens, head = sharding.spec("batch", "sequence"), sharding.spec("vocabulary")
        results = sharding.spec("batch", "sequence", "vocabulary")
        return sharding.per_device(function, self.mesh, (tokens, head, tokens), results)

    def _widens(self, rows: Array) -> bool:
        return self.emulates_bfloat16 and rows.shape[-2] > matmul.FEW_ROWS

    def uses_flash(self, model: ModelConfig, length: int) -> bool:
        is_biased = model.positions in ("alibi", "relative")
        return not is_biased and self._flashes(model.head_size, length, length)

    @property
    def _splits_rows(self) -> bool:
        return self.mesh is not None and sharding.shards(self.mesh, "sequence") > 1

    def _flashes(self, head_size: int, *lengths: int) -> bool:
        if self.precision == "float32":
            return False
        if self.platform == "tpu":
            return not (self._splits_rows or any(n % flash.SPLASH_TILE for n in lengths))
        return self.has_cudnn and head_size % 8 == 0 and head_size <= 128
