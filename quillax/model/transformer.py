"""The model: embed, run the blocks, and score tokens."""

import math
from dataclasses import field
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from quillax import sharding
from quillax.batch import UNSCORED, Batch, IntArray, Tokens
from quillax.config import ModelConfig, Remat
from quillax.errors import InputError
from quillax.model.auxiliary import Aux, Sown
from quillax.model.cache import Cache
from quillax.model.encoder_decoder import decoder_inputs
from quillax.model.kernels import Kernels, Mask, TokenLayout
from quillax.model.kernels.norm import unit_rms
from quillax.model.kv_cache import updated_layout, write_slots
from quillax.model.layers import HiddenStates, Part
from quillax.model.speedrun import NgramEmbeddings
from quillax.model.stack import Stack, StackOutput, fold_keys
from quillax.model.stacked import Params


class Transformer(Part):
    """One forward pass for training, prefill and decoding."""

    vocab_size: int = field(kw_only=True)
    remat: Remat = "none"

    @classmethod
    def sized(cls, config: ModelConfig, tokenizer_size: int, kernels: Kernels) -> "Transformer":
        """The model for a tokenizer, unless the settings ask for a larger vocabulary."""
        # An encoder's mask token is one more id.
        needed = tokenizer_size if config.is_causal else tokenizer_size + 1
        if (vocab_size := config.vocab_size or needed) < needed:
            raise InputError(
                f"model.vocab-size ({vocab_size:,}) is below the tokenizer's {needed:,}."
            )
        model = cls(config, kernels, vocab_size=vocab_size)
        shards = sharding.shards(kernels.mesh, "vocabulary") if kernels.mesh else 1
        if model.padded_vocab_size % shards:
            raise InputError(
                f"mesh.tensor ({shards}) must divide the padded vocabulary "
                f"({model.padded_vocab_size:,}). Change it, or raise --model.vocab-size."
            )
        return model

    @property
    def padded_vocab_size(self) -> int:
        """Rows in the embedding and the head: a round number multiplies and shards better."""
        multiple = 128 if self.vocab_size > 1024 else 8
        return math.ceil(self.vocab_size / multiple) * multiple

    @nn.compact
    def __call__(
        self, tokens: Tokens, cache: Cache | None = None, dropout_keys: Array | None = None
    ) -> StackOutput:
        """Final hidden states, the cache with these tokens in it, and what the parts sowed."""
        config = self.config
        shape = {"vocabulary": self.padded_vocab_size, "width": config.width}
        std = 1.0 if config.normalises_embeddings else 0.02
        table = self.weight("embedding", shape, std=std, role="embedding")
        if not config.tie_embeddings:
            self.weight("head", shape, role="head")
        if config.value_embeddings:
            self.weight("value_embedding", shape, std=0.5, role="embedding")

        source = None
        encoder_sown: list[Sown] = []
        if config.has_source:
            encoded = None
            if tokens.source is not None:
                encoded, _, encoder_sown = self._encode(table, tokens.source, dropout_keys)
            positions, mask, source = decoder_inputs(tokens, encoded, cache)
        else:
            mask = _mask(tokens, cache, config.is_causal)
            positions = mask.queries.positions

        x, value_embeddings = self._embed(table, tokens)
        if config.reads_earlier_ids:
            ids = jnp.asarray(tokens.ids)
            if cache is not None and cache.ids is not None:
                cache = cache._replace(ids=write_slots(cache.ids, ids, positions))
            ngrams = NgramEmbeddings(config, self.kernels)
            nn.share_scope(self, ngrams)
            x += ngrams(ids, mask, None if cache is None else cache.ids, shape)

        stack = Stack(config, self.kernels, self.remat)
        nn.share_scope(self, stack)  # Its weights lie beside the embeddings in a checkpoint.
        x, cache, sown = stack(
            x,
            positions,
            mask,
            cache,
            dropout_keys,
            source=source,
            value_embeddings=value_embeddings,
        )
        return StackOutput(x, cache, encoder_sown + sown)

    def _embed(self, table: Array, tokens: Tokens) -> tuple[HiddenStates, HiddenStates | None]:
        """The tokens' embeddings, and their value embeddings if there are any."""
        ids = jnp.asarray(tokens.ids)
        x = self.kernels.lookup(table, ids).astype(jnp.float32)
        if self.config.normalises_embeddings:
            x = unit_rms(x, self.config.norm_epsilon)
        value_table = nn.unbox(self.get_variable("params", "value_embedding"))
        return x, None if value_table is None else self.kernels.lookup(value_table, ids)

    def _encode(self, table: Array, source: Tokens, dropout_keys: Array | None) -> StackOutput:
        """Run an encoder-decoder's encoder."""
        config = self.config.encoder
        mask = _mask(source, None, is_causal=False)
        x, value_embeddings = self._embed(table, source)
        # The decoder folds the numbers 0 to `layers` into the dropout keys, so take the next.
        keys = fold_keys(dropout_keys, config.layers + 1)
        encoder = Stack(config, self.kernels, self.remat, name="encoder")
        return encoder(
            x, mask.queries.positions, mask, None, keys, value_embeddings=value_embeddings
        )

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
        total = self.cross_entropy(params, hidden, batch.targets, is_sparse=self.is_sparse(batch))
        return total, jnp.sum(batch.targets != UNSCORED)

    @nn.nowrap
    def is_sparse(self, batch: Batch) -> bool:
        """Whether to skip unscored tokens, which pays if they are many and logits are costly."""
        config = self.config
        # Packed rows are usually chats, whose prompts are unscored.
        is_packed = batch.tokens.segments is not None and not config.has_source
        is_masked_lm = not config.is_causal
        return (is_packed or is_masked_lm) and self.vocab_size > 4 * config.width

    @nn.nowrap
    def cross_entropy(
        self,
        params: Params,
        hidden: HiddenStates,
        targets: IntArray,
        **options: Any,
    ) -> Float[Array, ""]:
        """Summed over the scored targets. The options are those of `Kernels.cross_entropy`."""
        head = self._head(params)
        return self.kernels.cross_entropy(
            hidden, head, jnp.asarray(targets), self.vocab_size, **options
        )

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
    ) -> tuple[HiddenStates, Any]:
        """Final hidden states, and the cache with these tokens in it, if one was given."""
        outputs: Any = self.apply({"params": params}, tokens, cache, dropout_keys)
        hidden, cache, _ = outputs
        return hidden, cache

    @nn.nowrap
    def forward_with_aux(
        self, params: Params, tokens: Tokens, dropout_keys: Array | None = None
    ) -> tuple[HiddenStates, Aux]:
        """Final hidden states, and the parts' auxiliary losses and statistics."""
        outputs: Any = self.apply({"params": params}, tokens, None, dropout_keys)
        hidden, _, sown = outputs
        return hidden, Aux.of(sown)

    @nn.nowrap
    def _head(self, params: Params) -> Array:
        return nn.unbox(params["head" if "head" in params else "embedding"])


def _mask(tokens: Tokens, cache: Cache | None, is_causal: bool) -> Mask:
    """The keys are the tokens themselves, or else the cache's slots once they are written."""
    queries = TokenLayout.of(tokens)
    if cache is None:
        is_unpacked = tokens.positions is None and tokens.segments is None
        return Mask(queries, queries, is_causal, is_unpacked=is_unpacked)
    queries = queries._replace(positions=jnp.broadcast_to(queries.positions, tokens.ids.shape))
    return Mask(queries, updated_layout(cache.layout, queries), is_causal)
