"""An estimate of a step's memory on one device, from shapes alone.

The counts of live arrays below were read off XLA's buffer assignments for the CPU, which
benchmarks/compile_at_scale.py compares them with.
"""

import math
from typing import Any

import jax

from quillax import sharding
from quillax.config import Config, Remat
from quillax.model import Transformer
from quillax.model.kernels import attention
from quillax.model.stack import is_scanned
from quillax.train.optimizer import trainable
from quillax.train.step import TrainState

FLOAT, HALF = 4, 2


class MemoryModel:
    def __init__(self, config: Config, model: Transformer, state: TrainState) -> None:
        shape, kernels, mesh = config.model, model.kernels, model.kernels.mesh
        assert mesh is not None
        tensor, context = sharding.shards(mesh, "heads"), sharding.shards(mesh, "sequence")
        self.tokens_per_row = config.row_length // context
        # A source adds a layer of the encoder, and cross-attention.
        self.layers = shape.layers * (2.6 if shape.has_source else 1)
        trained = trainable(model, config.optimizer, state.params)
        self.state, self.gradients = _bytes_on_device(state), _bytes_on_device(trained)

        # Bytes for each token in one layer.
        matmul_bytes = (
            HALF if kernels.precision == "bfloat16" and kernels.platform != "cpu" else FLOAT
        )
        width, hidden = shape.width / tensor, shape.hidden_width / tensor
        keys = shape.resolved_kv_heads * shape.resolved_head_dim / tensor
        windows = [spec.window for spec in shape.layer_specs if spec.is_attention]
        seen = [_keys_seen(config, window, context) for window in windows]
        scores = FLOAT * shape.heads / tensor * sum(seen) / shape.layers
        if kernels.uses_flash(shape, config.row_length):
            scores = 0
        dense = 15 * FLOAT * width + 5 * matmul_bytes * hidden
        fused = 1 if is_scanned(shape, kernels) else 0.75
        matmul_outputs = 2 * width + 2 * keys + (2 if shape.mlp == "swiglu" else 1) * hidden
        self.kept: dict[Remat, float] = {
            "none": fused * (dense + 2.25 * scores),
            "products": FLOAT * width
            + (FLOAT if kernels.precision == "float32" else HALF) * matmul_outputs,
            "full": FLOAT * width,
        }
        if kernels.activations == "bfloat16":
            # What the matmuls, the norms and attention read. The rest is recomputed.
            queries = shape.heads * shape.resolved_head_dim / tensor
            attended = 2 * queries + 2 * keys + (queries + keys if shape.qk_norm else 0)
            dense = HALF * (4 * width + attended + (3 if shape.mlp == "swiglu" else 2) * hidden)
            self.kept = {
                "none": (1.5 if is_scanned(shape, kernels) else 1.03) * dense + 2 * scores,
                "products": HALF * (width + matmul_outputs),
                "full": HALF * width,
            }
        gathered = 4 * FLOAT * shape.width if tensor > 1 else 0
        self.working = dense + 2 * scores + gathered

        # Weights that FSDP gathers, with their gradients.
        sizes = [
            FLOAT * leaf.size / shape.layers for leaf in jax.tree.leaves(state.params["blocks"])
        ]
        self.layer = 2 * sum(sizes) / tensor
        self.vocabulary, self.chunk = model.padded_vocab_size / tensor, kernels.logits_per_chunk
        # The logits and their gradient.
        self.logit = 2 * (HALF if kernels.has_single_pass_loss else FLOAT)
        self.head = 3 * FLOAT * self.vocabulary * shape.width
        owned = max(sizes) * -(-shape.layers // mesh.size)
        self.muon = 2 * self.gradients + 4 * owned if config.optimizer.name == "muon" else 0

    def bytes(self, remat: Remat, micro_batch_size: int, micro_batches: int) -> int:
        tokens = micro_batch_size * self.tokens_per_row
        in_a_layer = self.layer + tokens * self.working
        in_the_loss = self.head + self.logit * min(self.chunk, tokens * self.vocabulary)
        kept = self.layers * tokens * self.kept[remat]
        backward = min(2, micro_batches) * self.gradients + kept + max(in_a_layer, in_the_loss)
        batch = 4 * FLOAT * tokens * micro_batches
        return int(self.state + batch + max(backward, self.muon))


def _keys_seen(config: Config, window: int | None, pieces: int) -> float:
    """How many scores a query computes, on average, masked ones included."""
    length, is_causal = config.row_length, config.model.architecture == "decoder"
    blocks = -(-length // attention.block_size(length)) if is_causal and pieces == 1 else 1
    whole = length * (blocks + 1) / (2 * blocks)
    return min(whole, attention.Band.of(window, is_causal).key_count) if window else whole


def _bytes_on_device(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
