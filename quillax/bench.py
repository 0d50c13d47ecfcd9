"""How fast the devices at hand train and decode a model, with no data."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from quillax import sharding
from quillax.batch import Batch, Tokens
from quillax.common.console import log
from quillax.config import Config, InferencePrecision
from quillax.data.corpus import vocabulary_size
from quillax.errors import InputError
from quillax.generate.engine import Engine
from quillax.generate.job import Job
from quillax.generate.options import Sampling
from quillax.generate.programs import Programs
from quillax.model import Kernels, Params, Transformer, flops_per_token, parameter_count
from quillax.model.inference import for_inference, inference_kernels
from quillax.model.kernels.hardware import Device
from quillax.model.kernels.runtime import (
    enable_compile_cache,
    refuse_cpu_fallback,
    release_free_memory,
)
from quillax.model.stacked import stack_indices
from quillax.model.weights import Weight, map_weights
from quillax.tokenizers.vocabularies import load_tokenizer
from quillax.train.loop import step_program
from quillax.train.plan import Plan
from quillax.train.step import StepInputs, initial_state, key_data, state_shardings

PROMPT, NEW_TOKENS = 16, 128


@dataclass(frozen=True)
class Training:
    device: str
    devices: int
    parameters: int
    kernels: str
    tokens_per_second: float
    flops_per_second: float
    mfu: float | None
    """None where the device's peak is not known."""


@dataclass(frozen=True)
class Decoding:
    decode_tokens_per_second: dict[int, float]
    """By the number of sequences at once."""
    decode_bytes_per_second: float
    """Of weights, for the first of those."""


def training(config: Config, seconds: float = 3) -> Training:
    """The compiled step that `train` would run, on random tokens."""
    enable_compile_cache()
    refuse_cpu_fallback()
    device, mesh = (
        Device.current(),
        sharding.make_mesh(sharding.mesh_shape(config, jax.device_count())),
    )
    kernels = Kernels.for_training(config, mesh, device)
    model = Transformer.sized(config.model, vocabulary_size(config.data), kernels)
    plan = Plan.choose(config, model, device)
    plan.check_memory()
    start = functools.partial(initial_state, plan.model, config.optimizer)
    state = kernels.jit(start, out_shardings=state_shardings(model, config.optimizer))(key_data(0))
    ids = np.random.default_rng(0).integers(0, model.vocab_size, (2, *plan.batch.shape), np.int32)
    source = Tokens(ids[1]) if config.model.has_source else None
    batch = jax.device_put(Batch(Tokens(ids[0], source=source), ids[1]), plan.batch.sharding)
    inputs = StepInputs.at(config, 1, 100)
    program = step_program(config, plan).lower(state, batch, inputs).compile()
    release_free_memory()

    def step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(program(state, batch, inputs))

    log.info("Timing training.")
    rate = config.train.batch_size * config.row_length / _median_seconds(step, seconds)
    if config.train.profile:
        with jax.profiler.trace(config.train.profile):
            step()
    frozen = config.optimizer.freeze_embeddings
    flops = rate * flops_per_token(model, config.row_length, freeze_embeddings=frozen)
    mfu = flops / (device.peak_flops * mesh.size) if device.peak_flops else None
    described = kernels.describe(config.model, config.row_length)
    return Training(device.name, mesh.size, parameter_count(model), described, rate, flops, mfu)


def decoding(
    config: Config,
    precision: InferencePrecision | None = None,
    sequences: tuple[int, ...] = (1, 32),
    seconds: float = 3,
) -> Decoding:
    """The engine that `generate` uses, greedy, on random weights."""
    enable_compile_cache()
    refuse_cpu_fallback()
    config.model.require("Decoding", "decoder", "encoder-decoder")
    if (context := config.model.context) < 4 or not all(1 <= n <= 4096 for n in sequences):
        raise InputError("Decoding needs a context of 4 or more, and from 1 to 4,096 sequences.")
    model = Transformer.sized(config.model, vocabulary_size(config.data), Kernels())
    model = model.clone(kernels=inference_kernels(model, precision, None))
    # The layers' weights are equal, but each is converted to a copy of its own.
    outer, specs = _random_weights(model), config.model.layer_specs
    blocks = outer.pop("blocks")
    layers = [
        {entry: blocks[entry] for entry in stack_indices(blocks, specs, layer)}
        for layer in range(len(specs))
    ]
    params = for_inference(model, iter([outer, *layers]))
    engine = Engine(Programs(model, tokenizer := load_tokenizer("bytes"), params))
    length, rng = min(PROMPT, context // 4), np.random.default_rng(0)
    count = min(NEW_TOKENS, context - length - 1)
    sampling = Sampling(max_tokens=count, temperature=0, ignore_eos=True, no_speculation=True)

    def generate(rows: int) -> None:
        prompts = rng.integers(0, 256, (rows, length)).tolist()
        list(engine.in_order(Job(tokenizer, config.model, ids, sampling) for ids in prompts))

    log.info("Timing decoding.")
    rates = {
        rows: rows * count / _median_seconds(functools.partial(generate, rows), seconds / 2)
        for rows in sequences
    }
    read = params["blocks"], params.get("head", params["embedding"])
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(read))
    return Decoding(rates, size * rates[sequences[0]] / sequences[0])


def _random_weights(model: Transformer) -> Params:
    """Those outside the blocks, and one block's. Zeros could run faster than real weights do."""
    mesh = model.kernels.mesh
    assert mesh is not None

    def drawn(weight: Weight) -> Any:
        first = 1 if weight.name.startswith("blocks.") else 0  # Without the axis of layers.
        shape, placed = weight.shape[first:], sharding.named(mesh, *weight.axes[first:])
        noise = jax.random.normal(jax.random.key(0), shape) * shape[-1] ** -0.5
        return jax.lax.with_sharding_constraint(noise, placed)

    return jax.jit(lambda: map_weights(drawn, model))()


def _median_seconds(work: Callable[[], None], seconds: float) -> float:
    work()  # Compiles.
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
