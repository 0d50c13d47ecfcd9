"""The decoder: embed, run the blocks, normalise, and score the next token."""

from dataclasses import field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from quillax import plugins, sharding
from quillax.batch import UNSCORED, Batch, Tokens
from quillax.config import ModelConfig, Remat
from quillax.errors import InputError
from quillax.model.block import Block
from quillax.model.cache import Cache, LayerCache
from quillax.model.kernels import Kernels, Mask
from quillax.model.layers import PRODUCT, Part, Stream, unit_rms
from quillax.model.positions import SCHEMES, Rotate

Params = dict[str, Any]

# Unrolled layers run faster, and scanned ones compile in a time that does not grow with depth.
MAX_UNROLLED_LAYERS = 12


class Transformer(Part):
    """One forward pass for training, prefill and decoding."""

    vocab_size: int = field(kw_only=True)
    remat: Remat = "none"

    @classmethod
    def sized(cls, config: ModelConfig, tokenizer_size: int, kernels: Kernels) -> "Transformer":
        """The model for a tokenizer, unless the settings ask for a larger vocabulary."""
        if (vocab_size := config.vocab_size or tokenizer_size) < tokenizer_size:
            raise InputError(
                f"model.vocab-size ({vocab_size:,}) is below the tokenizer's {tokenizer_size:,}."
            )
        model = cls(config, kernels, vocab_size=vocab_size)
        pieces = sharding.shards(kernels.mesh, "vocabulary") if kernels.mesh else 1
        if model.padded_vocab_size % pieces:
            raise InputError(
                f"mesh.tensor ({pieces}) must divide the padded vocabulary "
                f"({model.padded_vocab_size:,}). Change it, or raise --model.vocab-size."
            )
        return model

    @property
    def padded_vocab_size(self) -> int:
        """Rows in the embedding and the head: a round number multiplies and shards better."""
        multiple = 128 if self.vocab_size > 1024 else 8
        return -(-self.vocab_size // multiple) * multiple

    @nn.compact
    def __call__(
        self, tokens: Tokens, cache: Cache | None = None, dropout_keys: Array | None = None
    ) -> tuple[Stream, Cache | None]:
        """Final hidden states, and the cache with these tokens in it."""
        config = self.config
        ids, positions, segments, trunks = tokens
        if positions is None:
            positions = jnp.arange(ids.shape[1])[None]
        if cache is None:
            mask = Mask(positions, positions, segments, segments, trunks)
        else:
            positions = jnp.broadcast_to(positions, ids.shape)
            mask = Mask(positions, cache.positions_with(positions))

        table = {"vocabulary": self.padded_vocab_size, "width": config.width}
        std = 1.0 if config.normalises_embeddings else 0.02
        x = self.kernels.lookup(self.weight("embedding", table, std=std), ids).astype(jnp.float32)
        if config.normalises_embeddings:
            x = unit_rms(x, config.norm_epsilon)
        if not config.tie_embeddings:
            self.weight("head", table)
        scheme = SCHEMES[config.positions](config, name="positions")
        x = self.dropout(scheme.add(x, positions), dropout_keys, site=config.layers)

        x, layers = self._blocks(x, mask, scheme.rotation(positions), cache, dropout_keys)
        return self.norm("final_norm", x), cache and Cache(layers, mask.key_positions)

    @nn.nowrap
    def logits(self, params: Params, hidden: Array) -> Float[Array, "... vocabulary"]:
        logits = self.kernels.linear(hidden, self._head(params), float32_result=True)
        return logits[..., : self.vocab_size]

    @nn.nowrap
    def loss(
        self, params: Params, batch: Batch, dropout_keys: Array | None = None
    ) -> tuple[Array, Array]:
        """The summed cross-entropy in nats, and the number of targets in the sum."""
        hidden, _ = self.forward(params, batch.tokens, dropout_keys=dropout_keys)
        # Packed rows are mostly chats. With a small vocabulary, sorting them would gain nothing.
        is_sparse = batch.tokens.segments is not None and self.vocab_size > 4 * self.config.width
        total = self.kernels.cross_entropy(
            hidden, self._head(params), batch.targets, self.vocab_size, is_sparse=is_sparse
        )
        return total, jnp.sum(batch.targets != UNSCORED)

    @nn.nowrap
    def forward(self, params: Params, *arguments: Any, **options: Any) -> Any:
        """`apply`, for the one variable collection that there is."""
        return self.apply({"params": params}, *arguments, **options)

    @nn.nowrap
    def _head(self, params: Params) -> Array:
        return nn.unbox(params["head" if "head" in params else "embedding"])

    def _blocks(
        self, x: Stream, mask: Mask, rotate: Rotate, cache: Cache | None, dropout_keys: Array | None
    ) -> tuple[Stream, Any]:
        kind = plugins.imported(self.config.block) if self.config.block else Block
        block, depth = kind(self.config, self.kernels, parent=None), self.config.layers

        def initial(key: Array) -> Any:
            keys = jax.random.split(key, depth)
            stacked = jax.vmap(lambda key: block.init(key, x, mask, rotate)["params"])(keys)
            return nn.meta.add_axis(stacked, 0, {nn.PARTITION_NAME: "layers"})

        weights: Any = self.stored("blocks", initial)
        if self.is_initializing():
            return x, ()

        def layer(x: Stream, weights: Params, index: Array, past: LayerCache | None = None) -> Any:
            x = sharding.constrain(x, self.kernels.mesh, "batch", "sequence", "features")
            keys = jax.tree.map(jax.vmap(lambda key: jax.random.fold_in(key, index)), dropout_keys)
            return block.apply({"params": weights}, x, mask, rotate, past, keys)

        scanned = depth > MAX_UNROLLED_LAYERS and not isinstance(weights, list)
        run: Any = layer
        if self.remat != "none":
            kept = [PRODUCT] if self.remat == "products" else []
            policy = jax.checkpoint_policies.save_only_these_names(*kept)
            run = jax.checkpoint(layer, policy=policy, prevent_cse=not scanned)
        if scanned:
            pasts = cache and jax.tree.map(lambda *layers: jnp.stack(layers), *cache.layers)
            x, pasts = jax.lax.scan(
                lambda x, each: run(x, *each), x, (weights, jnp.arange(depth), pasts)
            )
            return x, tuple(unstacked(pasts))
        run, caches = jax.jit(run), []  # Traced once, however many layers there are.
        for index, each in enumerate(unstacked(weights)):
            x, written = run(x, each, index, cache and cache.layers[index])
            caches.append(written)
        return x, tuple(caches)


def unstacked(blocks: Any) -> list[Any]:
    """A stacked tree as a list of layers. Decoding keeps weights so, as slicing copies."""
    if isinstance(blocks, list):
        return blocks
    leaves, tree = jax.tree.flatten(blocks)
    return [
        jax.tree.unflatten(tree, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True)
    ]
