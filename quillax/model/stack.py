"""From embeddings to hidden states: positions, the blocks, and a last norm."""

from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Int

from quillax import plugins, sharding
from quillax.config import ModelConfig, Remat
from quillax.model.auxiliary import COLLECTIONS, Sown, layer_means
from quillax.model.block import Block
from quillax.model.cache import Cache
from quillax.model.kernels import Kernels, Mask
from quillax.model.layers import PRODUCT, Part, Stream
from quillax.model.positions import SCHEMES, Rotate
from quillax.model.roles import declared


def is_scanned(config: ModelConfig, kernels: Kernels) -> bool:
    """Unrolled layers run faster. Scanned ones compile as fast at any depth, but must be alike."""
    return config.layers > kernels.most_unrolled_layers and not config.global_every


class Stack(Part):
    remat: Remat = "none"

    @nn.compact
    def __call__(
        self,
        x: Stream,
        positions: Int[Array, "#batch sequence"],
        mask: Mask,
        cache: Cache | None = None,
        dropout_keys: Array | None = None,
        **inputs: Any,
    ) -> tuple[Stream, Cache | None, list[Sown]]:
        """Every block also gets those of `inputs` that are not None."""
        extra = {name: value for name, value in inputs.items() if value is not None}
        scheme = SCHEMES[self.config.positions](self.config, name="positions")
        x = self.dropout(scheme.add(x, positions), dropout_keys, site=self.config.layers)
        x = x.astype(self.kernels.activations)
        x, layers, sown = self._blocks(
            x, mask, scheme.rotation(positions), cache, dropout_keys, extra
        )
        return self.norm("final_norm", x), cache and Cache(layers, *mask.keys[:2], cache.ids), sown

    def _blocks(
        self,
        x: Stream,
        mask: Mask,
        rotate: Rotate,
        cache: Cache | None,
        dropout_keys: Array | None,
        extra: dict[str, Any],
    ) -> tuple[Stream, Any, list[Sown]]:
        config, depth = self.config, self.config.layers
        kind = plugins.imported(config.block) if config.block else Block
        block = kind(config, self.kernels, parent=None)

        def initial(key: Array) -> Any:
            def one(key: Array) -> Any:
                flat = flatten_dict(block.init(key, x, mask, rotate, **extra)["params"])
                return unflatten_dict({path: declared(path[-1], flat[path]) for path in flat})

            stacked = jax.vmap(one)(jax.random.split(key, depth))
            return nn.meta.add_axis(stacked, 0, {nn.PARTITION_NAME: "layers"})

        weights: Any = self.stored("blocks", initial)
        if self.is_initializing():
            return x, (), []

        def layer(x: Stream, mask: Mask, weights: Any, index: Array, past: Any) -> Any:
            x = sharding.constrain(x, self.kernels.mesh, "batch", "sequence", "features")
            keys = folded(dropout_keys, index)
            (y, past), sown = block.apply(
                {"params": weights}, x, mask, rotate, past, keys, **extra, mutable=COLLECTIONS
            )
            return y.astype(x.dtype), (past, layer_means(sown))

        def mask_of(index: int) -> Mask:
            # A cache can outlast the context, and no layer has learnt to look further.
            limit = None if cache is None else config.context
            reaches = filter(None, (config.window_of(index), limit))
            return replace(mask, window=min(reaches, default=None))

        scanned = is_scanned(config, self.kernels) and not isinstance(weights, list)
        run: Any = layer
        if self.remat != "none":
            kept = [PRODUCT] if self.remat == "products" else []
            policy = jax.checkpoint_policies.save_only_these_names(*kept)
            run = jax.checkpoint(layer, policy=policy, prevent_cse=not scanned)
        if scanned:
            pasts = cache and jax.tree.map(lambda *layers: jnp.stack(layers), *cache.layers)
            x, (pasts, sown) = jax.lax.scan(
                lambda x, each: run(x, mask_of(0), *each), x, (weights, jnp.arange(depth), pasts)
            )
            return x, tuple(unstacked(pasts)), [sown]
        run, caches, reports = jax.jit(run), [], []  # Traced once for each kind of layer.
        for index, each in enumerate(unstacked(weights)):
            x, (written, sown) = run(x, mask_of(index), each, index, cache and cache.layers[index])
            caches.append(written)
            reports.append(sown)
        return x, tuple(caches), reports


def folded(keys: Array | None, number: Array | int) -> Array | None:
    """Each row's key for one part of the model."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def unstacked(blocks: Any) -> list[Any]:
    """A stacked tree as a list of layers. Decoding keeps weights so, as slicing copies."""
    if isinstance(blocks, list):
        return blocks
    leaves, tree = jax.tree.flatten(blocks)
    return [
        jax.tree.unflatten(tree, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True)
    ]
