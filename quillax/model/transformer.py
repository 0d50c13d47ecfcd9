"""The model: embed, run the blocks, and score tokens."""

from dataclasses import field, replace
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from quillax import sharding
from quillax.batch import UNSCORED, Batch, Tokens
from quillax.config import ModelConfig, Remat
from quillax.errors import InputError
from quillax.model.auxiliary import Aux, Sown
from quillax.model.cache import Cache, with_places, with_values
from quillax.model.kernels import Kernels, Mask, Places
from quillax.model.kernels.norm import unit_rms
from quillax.model.layers import Part, Stream
from quillax.model.recent import Recent
from quillax.model.source import paired
from quillax.model.stack import Stack, folded

Params = dict[str, Any]


class Transformer(Part):
    """One forward pass for training, prefill and decoding."""

    vocab_size: int = field(kw_only=True)
    remat: Remat = "none"

    @classmethod
    def sized(cls, config: ModelConfig, tokenizer_size: int, kernels: Kernels) -> "Transformer":
        """The model for a tokenizer, unless the settings ask for a larger vocabulary."""
        needed = tokenizer_size + (not config.is_causal)  # An encoder's mask is one more token.
        if (vocab_size := config.vocab_size or needed) < needed:
            raise InputError(
                f"model.vocab-size ({vocab_size:,}) is below the tokenizer's {needed:,}."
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
    ) -> tuple[Stream, Cache | None, Aux]:
        """Final hidden states, the cache with these tokens in it, and what the parts reported."""
        config, source, encoder_sown = self.config, None, list[Sown]()
        shape = {"vocabulary": self.padded_vocab_size, "width": config.width}
        std = 1.0 if config.normalises_embeddings else 0.02
        table = self.weight("embedding", shape, std=std, role="embedding")
        if not config.tie_embeddings:
            self.weight("head", shape, role="head")
        if config.value_embeddings:
            self.weight("value_embedding", shape, std=0.5, role="embedding")

        if config.has_source:
            states = None
            if tokens.source is not None:
                states, _, encoder_sown = self._encoded(table, tokens.source, dropout_keys)
            positions, mask, source = paired(tokens, states, cache)
        else:
            mask = _mask(tokens, cache, config.is_causal)
            positions = mask.queries.positions

        stack = Stack(config, self.kernels, self.remat)
        nn.share_scope(self, stack)
        x, values = self._embedded(table, tokens)
        if config.reads_earlier_ids:
            if cache is not None and cache.ids is not None:
                cache = cache._replace(ids=with_values(cache.ids, tokens.ids, positions))
            recent = Recent(config, self.kernels)
            nn.share_scope(self, recent)
            x += recent(tokens.ids, mask, cache and cache.ids, shape)
        x, cache, sown = stack(
            x, positions, mask, cache, dropout_keys, source=source, values=values
        )
        return x, cache, Aux.of(encoder_sown + sown)

    def _embedded(self, table: Array, tokens: Tokens) -> tuple[Stream, Stream | None]:
        """The tokens' embeddings, and their value embeddings if there are any."""
        x = self.kernels.lookup(table, tokens.ids).astype(jnp.float32)
        x = unit_rms(x, self.config.norm_epsilon) if self.config.normalises_embeddings else x
        values = nn.unbox(self.get_variable("params", "value_embedding"))
        return x, None if values is None else self.kernels.lookup(values, tokens.ids)

    def _encoded(self, table: Array, tokens: Tokens, dropout_keys: Array | None) -> Any:
        config, mask = replace(self.config, architecture="encoder"), _mask(tokens, None, False)
        (x, values), keys = self._embedded(table, tokens), folded(dropout_keys, config.layers + 1)
        encoder = Stack(config, self.kernels, self.remat, name="encoder")
        return encoder(x, mask.queries.positions, mask, None, keys, values=values)

    @nn.nowrap
    def logits(self, params: Params, hidden: Array) -> Float[Array, "... vocabulary"]:
        logits = self.kernels.linear(hidden, self._head(params), float32_result=True)
        return logits[..., : self.vocab_size]

    @nn.nowrap
    def loss(
        self,
        params: Params,
        batch: Batch,
        dropout_keys: Array | None = None,
        smoothing: float = 0.0,
    ) -> tuple[Array, Array]:
        """The summed cross-entropy in nats, and the number of targets in the sum."""
        hidden, _ = self.forward(params, batch.tokens, dropout_keys=dropout_keys)
        # Packed rows are mostly chats. With a small vocabulary, sorting them would gain nothing.
        is_chat = batch.tokens.segments is not None and not self.config.has_source
        is_sparse = (is_chat or not self.config.is_causal) and self.vocab_size > 4 * hidden.shape[2]
        options: dict[str, Any] = {"is_sparse": is_sparse, "smoothing": smoothing}
        total = self.cross_entropy(params, hidden, batch.targets, **options)
        return total, jnp.sum(batch.targets != UNSCORED)

    @nn.nowrap
    def cross_entropy(self, params: Params, hidden: Array, targets: Array, **options: Any) -> Array:
        head = self._head(params)
        return self.kernels.cross_entropy(hidden, head, targets, self.vocab_size, **options)

    @nn.nowrap
    def log_probabilities(
        self, params: Params, hidden: Array, targets: Array
    ) -> Float[Array, "batch sequence"]:
        """Of each target, and 0 where unscored. Differentiable, without holding all the logits."""
        return self.kernels.log_probabilities(hidden, self._head(params), targets, self.vocab_size)

    @nn.nowrap
    def forward(
        self,
        params: Params,
        tokens: Tokens,
        cache: Cache | None = None,
        dropout_keys: Array | None = None,
    ) -> tuple[Stream, Any]:
        """Final hidden states, and the cache with these tokens in it, if one was given."""
        outputs: Any = self.apply({"params": params}, tokens, cache, dropout_keys)
        hidden, cache, _ = outputs
        return hidden, cache

    @nn.nowrap
    def forward_with_aux(
        self, params: Params, tokens: Tokens, dropout_keys: Array | None = None
    ) -> tuple[Stream, Aux]:
        """Final hidden states, and the parts' auxiliary losses and statistics."""
        outputs: Any = self.apply({"params": params}, tokens, None, dropout_keys)
        hidden, _, aux = outputs
        return hidden, aux

    @nn.nowrap
    def _head(self, params: Params) -> Array:
        return nn.unbox(params["head" if "head" in params else "embedding"])


def _mask(tokens: Tokens, cache: Cache | None, is_causal: bool) -> Mask:
    own = Places.of(tokens)
    if cache is None:
        is_plain = tokens.positions is None and tokens.segments is None
        return Mask(own, own, is_causal, is_plain=is_plain)
    own = own._replace(positions=jnp.broadcast_to(own.positions, tokens.ids.shape))
    return Mask(own, with_places(cache.places, own), is_causal)
