"""How the blocks' weights are stored, whether the layers are scanned or unrolled.

Each entry of params["blocks"] is stacked over the layers that have it. With attention in one layer
of three and convolutions in the rest, "attention" and its norm have a third of the layers,
"convolution" and its norm two thirds, and "mlp" all of them.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from quillax.config.layers import LayerSpec

Params = dict[str, Any]
"""A tree of dictionaries, with arrays as its leaves."""


def layers_with(entry: str, specs: Sequence[LayerSpec]) -> list[int]:
    """The layers that an entry is stacked over, in order."""
    branch = entry.removesuffix("_bias").removesuffix("_norm")
    own = [layer for layer, spec in enumerate(specs) if spec.mixer_name in (entry, branch)]
    return own or list(range(len(specs)))


def rows_of_layer(blocks: Params, specs: Sequence[LayerSpec], layer: int) -> dict[str, int]:
    """The entries that a layer has, and where it is in the stack of each."""
    stacks = {entry: layers_with(entry, specs) for entry in blocks}
    return {entry: layers.index(layer) for entry, layers in stacks.items() if layer in layers}


def unstacked(blocks: Params, specs: Sequence[LayerSpec]) -> list[Params]:
    """Each layer's own weights."""
    layers: list[Params] = [{} for _ in specs]
    for entry, stack in blocks.items():
        leaves, tree = jax.tree.flatten(stack)
        rows = zip(*map(jnp.unstack, leaves), strict=True)
        for layer, row in zip(layers_with(entry, specs), rows, strict=True):
            layers[layer][entry] = jax.tree.unflatten(tree, row)
    return layers


def split_into_periods(
    blocks: Params, specs: Sequence[LayerSpec], period: int
) -> tuple[Params, Params]:
    """The whole periods, as [periods, rows in one, ...], and the layers that are left over."""
    count, left_over = divmod(len(specs), period)
    periods, rest = {}, {}
    for entry, stack in blocks.items():
        end = sum(layer < len(specs) - left_over for layer in layers_with(entry, specs))
        periods[entry] = jax.tree.map(
            lambda x, end=end: x[:end].reshape(count, -1, *x.shape[1:]), stack
        )
        if end < len(layers_with(entry, specs)):
            rest[entry] = jax.tree.map(lambda x, end=end: x[end:], stack)
    return periods, rest
