"""From embeddings to hidden states: positions, the blocks, and a last norm."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import path_aware_map
from jaxtyping import Array, Int

from quillax import sharding
from quillax.common import plugins
from quillax.config import ModelConfig, Remat
from quillax.config.layers import LayerSpec
from quillax.errors import InputError
from quillax.model.auxiliary import Sown, row_means
from quillax.model.block import Block
from quillax.model.cache import Cache
from quillax.model.encoder_decoder import DecoderBlock
from quillax.model.kernels import Kernels, Mask
from quillax.model.layers import MATMUL_TAG, HiddenStates, Part
from quillax.model.mixers import State
from quillax.model.positions import SCHEMES, Rotate
from quillax.model.roles import with_metadata
from quillax.model.stacked import Params, layers_with, split_into_periods, unstacked

_ALL_BUT_PARAMS = nn.DenyList("params")

RunLayer = Callable[..., tuple[HiddenStates, State | None, Sown]]


class StackOutput(NamedTuple):
    hidden: HiddenStates
    cache: Cache | None
    sown: list[Sown]


def is_scanned(config: ModelConfig, kernels: Kernels) -> bool:
    """Unrolled layers run faster. A scan over the pattern compiles as fast at any depth."""
    return config.layers > kernels.max_unrolled_layers and config.layers >= 2 * config.period


class Stack(Part):
    remat: Remat = "none"
    """Activation checkpointing: what a layer recomputes in the backward pass."""

    @nn.compact
    def __call__(
        self,
        x: HiddenStates,
        positions: Int[Array, "#batch sequence"],
        mask: Mask,
        cache: Cache | None = None,
        dropout_keys: Array | None = None,
        **inputs: Any,
    ) -> StackOutput:
        """Every block also gets those of `inputs` that are not None."""
        config = self.config
        inputs = {name: value for name, value in inputs.items() if value is not None}
        scheme = SCHEMES[config.positions](config, name="positions")
        # The layers fold 0 to layers - 1 into the keys, so the next number is free.
        x = self.dropout(scheme.add(x, positions), dropout_keys, site=config.layers)
        x = x.astype(self.kernels.activations)
        rotate = scheme.rotation(positions)

        def init_block(block: Part, key: Array) -> Any:
            return block.init(key, x, mask, rotate, **inputs)

        weights = self.parameter("blocks", functools.partial(self._initial_weights, init_block))
        if self.is_initializing():
            return StackOutput(self.norm("final_norm", x), None, [])
        layer = self._layer_function(rotate, dropout_keys, inputs)
        x, cache, sown = self._run_layers(layer, x, mask, weights, cache)
        return StackOutput(self.norm("final_norm", x), cache, sown)

    @nn.nowrap
    def _run_layers(
        self, layer: RunLayer, x: HiddenStates, mask: Mask, weights: Any, cache: Cache | None
    ) -> StackOutput:
        """`weights` are stacked, or in a loaded model a list, since slicing would copy them."""
        config = self.config
        specs = config.layer_specs
        indices = range(config.layers)
        is_stacked = not isinstance(weights, list)
        if is_stacked and cache is None and is_scanned(config, self.kernels):
            has_no_leftover_layers = config.layers % config.period == 0
            run = self._checkpointed(layer, in_scan=has_no_leftover_layers)
            if config.period > 1:
                run = _traced_once(run)
            x, sown = _scanned(run, config, x, mask, weights)
            return StackOutput(x, None, sown)

        run = _traced_once(self._checkpointed(layer, in_scan=False))
        layers = unstacked(weights, specs) if is_stacked else weights
        if cache is None:
            x, _, sown = _unrolled(run, specs, x, mask, layers, indices)
            return StackOutput(x, None, sown)
        # A cached sequence can be longer than the context, and no layer was trained to see so far.
        capped_specs = [_window_capped(config.context, spec) for spec in specs]
        x, states, sown = _unrolled(run, capped_specs, x, mask, layers, indices, cache.layers)
        return StackOutput(
            x, Cache(states, mask.keys.positions, mask.keys.segments, cache.ids), sown
        )

    @nn.nowrap
    def _block(self, spec: LayerSpec) -> Part:
        config = self.config
        if config.block:
            return plugins.imported(config.block)(config, self.kernels, parent=None)
        block_class = DecoderBlock if config.has_source else Block
        return block_class(config, self.kernels, spec, parent=None)

    @nn.nowrap
    def _initial_weights(self, init: Callable[[Part, Array], Any], key: Array) -> Params:
        """In the layout of stacked.py. A layer's weights depend on its own key alone."""
        specs = self.config.layer_specs
        keys = jax.random.split(key, self.config.layers)

        def one_layer(spec: LayerSpec, key: Array) -> Any:
            params = init(self._block(spec), key)["params"]
            return path_aware_map(lambda path, value: with_metadata(str(path[-1]), value), params)

        blocks = {}
        spec_by_mixer = {spec.mixer_name: spec for spec in specs}
        for spec in spec_by_mixer.values():
            # Initialize all layers as if they had this mixer. Then cut each entry, such as
            # "attention" or "mlp", to the layers that do have it. The compiler drops the rest.
            for entry, stack in jax.vmap(functools.partial(one_layer, spec))(keys).items():
                layers = np.array(layers_with(entry, specs))
                if len(layers) < len(specs):
                    stack = jax.tree.map(itemgetter(layers), stack)
                blocks[entry] = stack
        return nn.meta.add_axis(blocks, 0, {nn.PARTITION_NAME: "layers"})

    @nn.nowrap
    def _layer_function(
        self, rotate: Rotate, dropout_keys: Array | None, inputs: dict[str, Any]
    ) -> RunLayer:
        """One layer as a pure function of its weights."""

        def layer(
            spec: LayerSpec,
            x: HiddenStates,
            mask: Mask,
            weights: Params,
            index: Array,
            state: State | None,
        ) -> tuple[HiddenStates, State | None, Sown]:
            x = sharding.constrain(x, self.kernels.mesh, "batch", "sequence", "features")
            mask = replace(mask, window=spec.window)
            keys = fold_keys(dropout_keys, index)
            outputs: Any = self._block(spec).apply(
                {"params": weights}, x, mask, rotate, state, keys, **inputs, mutable=_ALL_BUT_PARAMS
            )
            (y, new_state), sown = outputs
            if state is not None:
                state = _checked_state(state, new_state)
            return y.astype(x.dtype), state, row_means(sown, len(x))

        return layer

    @nn.nowrap
    def _checkpointed(self, layer: RunLayer, *, in_scan: bool) -> RunLayer:
        if self.remat == "none":
            return layer
        # "products" saves the matmuls' outputs, and "full" only the layer's input.
        kept = [MATMUL_TAG] if self.remat == "products" else []
        policy = jax.checkpoint_policies.save_only_these_names(*kept)
        # Outside a scan, the compiler would merge the recomputation with the forward pass.
        return jax.checkpoint(layer, policy=policy, prevent_cse=not in_scan, static_argnums=0)


def _traced_once(layer: RunLayer) -> RunLayer:
    """Layers with equal specs then share one trace."""
    return jax.jit(layer, static_argnums=0)


def _checked_state(old: State, new: State) -> State:
    """A decoding loop needs the state to keep its shapes and types."""
    before, after = (jax.tree.map(jnp.shape, state) for state in (old, new))
    if before != after:
        raise InputError(
            "A part must return its state in the shapes that it was given: "
            f"{before}, and not {after}."
        )
    return jax.tree.map(lambda array, original: array.astype(original.dtype), new, old)


def _window_capped(context: int, spec: LayerSpec) -> LayerSpec:
    return replace(spec, window=min(spec.window or context, context))


def _unrolled(
    run: RunLayer,
    specs: Sequence[LayerSpec],
    x: HiddenStates,
    mask: Mask,
    layers: Sequence[Params],
    indices: Sequence[Array | int],
    states: Sequence[State] | None = None,
) -> tuple[HiddenStates, tuple[State, ...], list[Sown]]:
    """Run these layers in turn. `indices` are their numbers in the whole stack."""
    new_states, all_sown = [], []
    for spec, weights, index, old_state in zip(
        specs, layers, indices, states or [None] * len(specs), strict=True
    ):
        x, state, sown = run(spec, x, mask, weights, index, old_state)
        new_states.append(state)
        all_sown.append(sown)
    return x, tuple(new_states), all_sown


def _scanned(
    run: RunLayer, config: ModelConfig, x: HiddenStates, mask: Mask, blocks: Params
) -> tuple[HiddenStates, list[Sown]]:
    """Scan over the whole periods of the pattern, and unroll any layers that are left."""
    specs, period = config.layer_specs, config.period
    repeats = len(specs) // period
    scanned_layers = repeats * period

    def run_period(
        x: HiddenStates, inputs: tuple[list[Params], list[Array]]
    ) -> tuple[HiddenStates, list[Sown]]:
        layers, indices = inputs
        x, _, sown = _unrolled(run, specs[:period], x, mask, layers, indices)
        return x, sown

    repeated, left_over = split_into_periods(blocks, specs, period)
    indices = [jnp.arange(first, scanned_layers, period) for first in range(period)]
    x, stacked_sown = jax.lax.scan(run_period, x, (repeated, indices))
    # The scan stacked what each layer of the period sowed over its repeats.
    sown = [
        jax.tree.map(itemgetter(repeat), layer_sown)
        for layer_sown in stacked_sown
        for repeat in range(repeats)
    ]
    last_indices = range(scanned_layers, len(specs))
    x, _, last_sown = _unrolled(run, specs[scanned_layers:], x, mask, left_over, last_indices)
    return x, sown + last_sown


def fold_keys(keys: Array | None, number: Array | int) -> Array | None:
    """From each row's random key, one for a numbered part of the model."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, number)
