"""How the blocks' weights are stored, whether the layers are scanned or unrolled.

Each entry of params["blocks"] is stacked over the layers that have it. With attention in one layer
of three and convolutions in the rest, "attention" and its norm have a third of the layers,
"convolution" and its norm two thirds, and "mlp" all of them.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp

from quillax.config.layers import LayerSpec

Params = dict[str, Any]
"""A tree of dictionaries, with arrays as its leaves."""


def layers_with(entry: str, specs: Sequence[LayerSpec]) -> list[int]:
    """The layers that an entry, a key of params["blocks"], is stacked over, in order."""
    branch = entry.removesuffix("_bias").removesuffix("_norm")  # A norm goes with its branch.
    with_mixer = [layer for layer, spec in enumerate(specs) if spec.mixer_name in (entry, branch)]
    if with_mixer:
        return with_mixer
    return list(range(len(specs)))  # It is not a mixer's, so every layer has it.


def stack_indices(blocks: Params, specs: Sequence[LayerSpec], layer: int) -> dict[str, int]:
    """The entries that a layer has, each with the layer's index in that entry's stack."""
    stacks = {entry: layers_with(entry, specs) for entry in blocks}
    return {entry: layers.index(layer) for entry, layers in stacks.items() if layer in layers}


def unstacked(blocks: Params, specs: Sequence[LayerSpec]) -> list[Params]:
    """Each layer's own weights."""
    layers: list[Params] = [{} for _ in specs]
    for entry, stack in blocks.items():
        leaves, tree = jax.tree.flatten(stack)
        per_layer = zip(*map(jnp.unstack, leaves), strict=True)
        for layer, arrays in zip(layers_with(entry, specs), per_layer, strict=True):
            layers[layer][entry] = jax.tree.unflatten(tree, arrays)
    return layers


def split_into_periods(
    blocks: Params, specs: Sequence[LayerSpec], period: int
) -> tuple[list[Params], list[Params]]:
    """The weights for a scan over the repeating pattern, and for the layers that are left over.

    With 7 layers and a period of 3, the first list stacks layers (0, 3), (1, 4) and (2, 5), and the
    second holds layer 6.
    """
    end = len(specs) // period * period
    repeated: list[Params] = [{} for _ in range(period)]
    left_over: list[Params] = [{} for _ in specs[end:]]
    for entry, stack in blocks.items():
        layers = layers_with(entry, specs)
        per_period = sum(layer < period for layer in layers)
        in_periods = sum(layer < end for layer in layers)
        for index, layer in enumerate(layers):
            if layer < period:
                indices = slice(index, in_periods, per_period)
                repeated[layer][entry] = jax.tree.map(itemgetter(indices), stack)
            elif layer >= end:
                left_over[layer - end][entry] = jax.tree.map(itemgetter(index), stack)
    return repeated, left_over
