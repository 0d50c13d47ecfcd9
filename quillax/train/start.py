"""The state that a run begins with: new, another model's, or a mixture of the two."""

import functools
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike

from quillax.config import OptimizerConfig
from quillax.console import log
from quillax.interop.stored import open_model
from quillax.model import Params, Transformer, initial_params
from quillax.model.kernels import PROGRAMS_KEPT
from quillax.model.weights import map_weights, overlaid
from quillax.saved.checkpoints import Checkpoints
from quillax.saved.run_folder import Run, RunFolder
from quillax.train.origin import embedding_donor
from quillax.train.plan import Plan
from quillax.train.step import TrainState, key_data, random_key, state_from, state_shardings


def first_state(run: Run, plan: Plan) -> tuple[int, TrainState]:
    """The step that is already done, and the state after it."""
    config, origin, model = run.config, run.history.origin, plan.model
    mesh = model.kernels.mesh
    assert isinstance(mesh, Mesh)
    given: Params = {}
    if origin:
        place = f"step {origin.step} of {origin.run}" if origin.step else origin.run
        log.info(f"Starting from {place}.")
        if origin.is_branch:
            parent = Checkpoints(RunFolder(origin.run))
            step, state = parent.restore(plan.state._asdict(), origin.step)
            return step, TrainState(**state)
        given = open_model(origin.run, origin.step, config.model.plugins).params(mesh)
    elif config.train.embeddings_from:
        given = {"embedding": _donated_table(run, model, mesh)}
    # Only whole weights can lend their memory to the state.
    is_whole = origin and config.model.positions != "learned"
    program = _program(model, config.optimizer.without_schedule(), donate=bool(is_whole))
    return 0, program(given, key_data(config.train.seed))


@functools.lru_cache(PROGRAMS_KEPT)
def _program(model: Transformer, config: OptimizerConfig, *, donate: bool) -> Any:
    start = functools.partial(_started, model, config)
    placed = state_shardings(model, config)
    return model.kernels.jit(start, out_shardings=placed, donate_argnums=(0,) if donate else ())


def _started(
    model: Transformer, config: OptimizerConfig, given: Params, key: ArrayLike
) -> TrainState:
    # A table of learned positions may be cut short. The compiler drops unused initial values.
    fitted = map_weights(lambda weight, value: value[: weight.shape[0]], model, given)
    return state_from(model, config, overlaid(initial_params(model, random_key(key)), fitted))


def _donated_table(run: Run, model: Transformer, mesh: Mesh) -> Array:
    table = next(embedding_donor(run.config).pieces(mesh))["embedding"].astype(jnp.float32)
    table = table[: run.tokenizer.vocab_size]
    if model.config.normalises_embeddings and not run.config.optimizer.freeze_embeddings:
        # The norm hides the scale from the model, but the rate is meant for unit vectors.
        table /= jnp.sqrt(jnp.mean(table**2))
    return jnp.pad(table, ((0, model.padded_vocab_size - len(table)), (0, 0)))
