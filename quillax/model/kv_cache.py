"""One layer's KV cache: the kind of state that grows with the tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from quillax.model.kernels import TokenLayout

Positions = Int[Array, "#batch tokens"]


class KVCache(NamedTuple):
    """Keys and values of earlier tokens. A token's slot is its position, modulo the slots.

    A row can start a new sequence at any time: what is left of the old one lies in the new one's
    future, so it is masked until it is overwritten. Positions past the last slot wrap around, as
    in a ring buffer. That needs slots for the attention window plus the tokens of one call.
    """

    keys: Float[Array, "batch kv_heads slots head_dim"]
    values: Float[Array, "batch kv_heads slots head_dim"]

    @classmethod
    def empty(cls, batch: int, heads: int, slots: int, head_dim: int, dtype: str) -> "KVCache":
        shape = batch, heads, slots, head_dim
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def written(self, keys: Array, values: Array, positions: Positions) -> "KVCache":
        """With these tokens in their slots. Padding is not written."""
        return KVCache(_write(self.keys, keys, positions), _write(self.values, values, positions))


def updated_layout(slots: TokenLayout, new: TokenLayout) -> TokenLayout:
    """Each slot's position and segment, once the `new` tokens are written."""
    return jax.tree.map(lambda old, values: write_slots(old, values, new.positions), slots, new)


def write_slots(
    slots: Shaped[Array, "batch slots"], values: Shaped[Array, "batch tokens"], positions: Positions
) -> Shaped[Array, "batch slots"]:
    """`slots`, with one value written for each token."""
    return _write(slots[:, None], values[:, None], positions)[:, 0]


def _write(slots: Array, new: Array, positions: Positions) -> Array:
    # Unless every leading axis is indexed, the compiler transposes the whole cache and back.
    rows, heads = jnp.ogrid[: slots.shape[0], : slots.shape[1]]
    slot = jax.lax.rem(positions, slots.shape[2])  # Padding stays negative, and is dropped.
    targets = slots.at[rows[..., None], heads[..., None], slot[:, None]]
    return targets.set(new.astype(slots.dtype), mode="drop", wrap_negative_indices=False)
