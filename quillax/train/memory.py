"""An estimate of a step's memory on one device, from shapes alone.

The counts of live arrays below were read off XLA's buffer assignments for the CPU, which
benchmarks/compile_at_scale.py compares them with. Those for bfloat16 activations are from its
buffer assignments for an H100.
"""

import math
from typing import Any, NamedTuple

import jax

from quillax import sharding
from quillax.config import Config, Remat
from quillax.model import Kernels, Transformer
from quillax.model.kernels import attention
from quillax.model.stack import is_scanned
from quillax.train.optimizer import trainable
from quillax.train.step import TrainState

FLOAT32_BYTES, BFLOAT16_BYTES = 4, 2

# An encoder-decoder's layer, in decoder layers: it adds an encoder layer and cross-attention.
ENCODER_DECODER_FACTOR = 2.6


class MemoryModel:
    """The peak is the state and the batch, plus the larger of the backward pass and Muon's update.

    A factor that no comment derives is empirical: it was chosen to match XLA's figures.
    """

    def __init__(self, config: Config, model: Transformer, state: TrainState) -> None:
        model_config, kernels, mesh = config.model, model.kernels, model.kernels.mesh
        assert mesh is not None
        tensor_shards = sharding.shards(mesh, "heads")
        sequence_shards = sharding.shards(mesh, "sequence")
        self.tokens_per_row = config.row_length // sequence_shards
        self.layers = model_config.layers * (
            ENCODER_DECODER_FACTOR if model_config.has_source else 1
        )
        self.state_bytes = _bytes_on_device(state)
        self.gradient_bytes = _bytes_on_device(trainable(model, config.optimizer, state.params))
        self.activations = _activation_bytes(config, kernels, tensor_shards, sequence_shards)

        # One layer's weights, as FSDP gathers them, with their gradients.
        bytes_by_weight = [
            FLOAT32_BYTES * leaf.size / model_config.layers
            for leaf in jax.tree.leaves(state.params["blocks"])
        ]
        self.layer_weight_bytes = 2 * sum(bytes_by_weight) / tensor_shards

        self.local_vocab_size = model.padded_vocab_size / tensor_shards
        self.logits_per_chunk = kernels.logits_per_chunk
        # A logit and its gradient.
        self.bytes_per_logit = 2 * (
            BFLOAT16_BYTES if kernels.has_single_pass_loss else FLOAT32_BYTES
        )
        self.lm_head_bytes = 3 * FLOAT32_BYTES * self.local_vocab_size * model_config.width

        self.muon_bytes = 0.0
        if config.optimizer.name == "muon":
            # Each device orthogonalises whole matrices, for its share of the layers.
            largest_stack = max(bytes_by_weight) * math.ceil(model_config.layers / mesh.size)
            self.muon_bytes = 2 * self.gradient_bytes + 4 * largest_stack

    def peak_bytes(self, remat: Remat, micro_batch_size: int, micro_batches: int) -> int:
        tokens = micro_batch_size * self.tokens_per_row
        in_a_layer = self.layer_weight_bytes + tokens * self.activations.temporary
        logits = min(self.logits_per_chunk, tokens * self.local_vocab_size)
        in_the_loss = self.lm_head_bytes + self.bytes_per_logit * logits
        saved = self.layers * tokens * self.activations.saved[remat]
        gradient_copies = 2 if micro_batches > 1 else 1  # Accumulation keeps a running total.
        backward = gradient_copies * self.gradient_bytes + saved + max(in_a_layer, in_the_loss)
        batch = 4 * FLOAT32_BYTES * tokens * micro_batches  # Ids, positions, segments and targets.
        return int(self.state_bytes + batch + max(backward, self.muon_bytes))


class _ActivationBytes(NamedTuple):
    """For each token in one layer."""

    saved: dict[Remat, float]
    """Kept for the backward pass, under each policy of activation checkpointing."""
    temporary: float
    """Live only while this layer is being differentiated."""


def _activation_bytes(
    config: Config, kernels: Kernels, tensor_shards: int, sequence_shards: int
) -> _ActivationBytes:
    model = config.model
    width = model.width / tensor_shards
    mlp_width = model.hidden_width / tensor_shards
    query_width = model.heads * model.resolved_head_dim / tensor_shards
    kv_width = model.resolved_kv_heads * model.resolved_head_dim / tensor_shards
    up_projections = 2 if model.mlp == "swiglu" else 1
    matmul_outputs = 2 * width + 2 * kv_width + up_projections * mlp_width

    score_bytes = 0.0  # Flash attention stores no scores.
    if not kernels.uses_flash(model, config.row_length):
        windows = [spec.window for spec in model.layer_specs if spec.is_attention]
        scores = sum(_scores_per_query(config, window, sequence_shards) for window in windows)
        score_bytes = FLOAT32_BYTES * model.heads / tensor_shards * scores / model.layers

    saved: dict[Remat, float]
    if kernels.activations == "bfloat16":
        # The inputs of the matmuls, the norms and attention. The rest is recomputed.
        attention_inputs = 2 * query_width + 2 * kv_width
        if model.qk_norm:
            attention_inputs += query_width + kv_width
        mlp_inputs = (up_projections + 1) * mlp_width
        layer_bytes = BFLOAT16_BYTES * (4 * width + attention_inputs + mlp_inputs)
        scan_copy_factor = 1.5 if is_scanned(model, kernels) else 1.03
        saved = {
            "none": scan_copy_factor * layer_bytes + 2 * score_bytes,
            "products": BFLOAT16_BYTES * (width + matmul_outputs),
            "full": BFLOAT16_BYTES * width,
        }
    else:
        has_bfloat16_inputs = kernels.precision == "bfloat16" and kernels.platform != "cpu"
        input_bytes = BFLOAT16_BYTES if has_bfloat16_inputs else FLOAT32_BYTES
        output_bytes = FLOAT32_BYTES if kernels.precision == "float32" else BFLOAT16_BYTES
        # A layer's live arrays: 15 as wide as the residual stream, and 5 as wide as the MLP.
        layer_bytes = 15 * FLOAT32_BYTES * width + 5 * input_bytes * mlp_width
        left_after_fusion = 1 if is_scanned(model, kernels) else 0.75
        saved = {
            "none": left_after_fusion * (layer_bytes + 2.25 * score_bytes),
            "products": FLOAT32_BYTES * width + output_bytes * matmul_outputs,
            "full": FLOAT32_BYTES * width,
        }
    all_gather_bytes = 4 * FLOAT32_BYTES * model.width if tensor_shards > 1 else 0
    return _ActivationBytes(saved, temporary=layer_bytes + 2 * score_bytes + all_gather_bytes)


def _scores_per_query(config: Config, window: int | None, sequence_shards: int) -> float:
    """On average, masked ones included."""
    length = config.row_length
    is_causal = config.model.architecture == "decoder"
    skips_future_blocks = is_causal and sequence_shards == 1
    blocks = math.ceil(length / attention.block_size(length)) if skips_future_blocks else 1
    # Block i of queries sees i blocks of keys, so the mean is (blocks + 1) / 2 of them.
    unwindowed = length * (blocks + 1) / (2 * blocks)
    return min(unwindowed, attention.Band.of(window, is_causal).key_count) if window else unwindowed


def _bytes_on_device(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
