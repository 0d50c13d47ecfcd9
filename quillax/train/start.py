"""The state that a run begins with: fresh weights, another model's, or some of each."""

import functools

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.stages import Wrapped
from jaxtyping import Array, ArrayLike

from quillax.common.console import log
from quillax.config import OptimizerConfig
from quillax.interop.stored import open_model
from quillax.model import Params, Transformer, initial_params
from quillax.model.kernels import JIT_CACHE_SIZE
from quillax.model.weights import map_weights, replace_leaves
from quillax.saved.checkpoints import Checkpoints
from quillax.saved.run_folder import Run, RunFolder
from quillax.train.origin import open_embedding_source
from quillax.train.plan import Plan
from quillax.train.step import TrainState, key_data, random_key, state_from, state_shardings


def first_state(run: Run, plan: Plan) -> tuple[int, TrainState]:
    """The step that is already done, and the state after it."""
    config, origin, model = run.config, run.history.origin, plan.model
    mesh = model.kernels.mesh
    assert isinstance(mesh, Mesh)
    pretrained: Params = {}
    if origin:
        place = f"step {origin.step} of {origin.run}" if origin.step else origin.run
        log.info(f"Starting from {place}.")
        if origin.is_branch:
            parent = Checkpoints(RunFolder(origin.run))
            step, state = parent.restore(plan.state._asdict(), origin.step)
            return step, TrainState(**state)
        pretrained = open_model(origin.run, origin.step, config.model.plugins).params(mesh)
    elif config.train.embeddings_from:
        pretrained = {"embedding": _pretrained_embedding(run, model, mesh)}
    # The state can reuse those arrays' memory only if their shapes stay the same, and a table
    # of learned positions may be cut to a shorter context.
    donate = origin is not None and config.model.positions != "learned"
    program = _jitted_init(model, config.optimizer.without_schedule(), donate=donate)
    return 0, program(pretrained, key_data(config.train.seed))


@functools.lru_cache(JIT_CACHE_SIZE)
def _jitted_init(model: Transformer, config: OptimizerConfig, *, donate: bool) -> Wrapped:
    start = functools.partial(_state_from_pretrained, model, config)
    shardings = state_shardings(model, config)
    return model.kernels.jit(start, out_shardings=shardings, donate_argnums=(0,) if donate else ())


def _state_from_pretrained(
    model: Transformer, config: OptimizerConfig, pretrained: Params, key: ArrayLike
) -> TrainState:
    """Fresh weights fill the gaps in `pretrained`. The compiler drops those not needed."""
    truncated = map_weights(lambda weight, value: value[: weight.shape[0]], model, pretrained)
    return state_from(
        model, config, replace_leaves(initial_params(model, random_key(key)), truncated)
    )


def _pretrained_embedding(run: Run, model: Transformer, mesh: Mesh) -> Array:
    # The first piece holds the weights outside the blocks.
    outside_blocks = next(open_embedding_source(run.config).pieces(mesh))
    table = outside_blocks["embedding"].astype(jnp.float32)
    table = table[: run.tokenizer.vocab_size]
    if model.config.normalises_embeddings and not run.config.optimizer.freeze_embeddings:
        # The model normalises its embeddings, so their scale matters only to the optimizer. Its
        # learning rate assumes an RMS of 1, as a fresh table has.
        table /= jnp.sqrt(jnp.mean(table**2))
    return jnp.pad(table, ((0, model.padded_vocab_size - len(table)), (0, 0)))
