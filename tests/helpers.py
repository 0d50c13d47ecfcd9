import json
import os
import random
import socket
import subprocess
import sys
import time

import jax
import numpy as np

import quillax
from quillax.model import Kernels, Transformer
from quillax.model.weights import map_weights

WORDS = "the a cat dog sat ran on under mat tree and then slowly quickly café 春风 🙂".split()

TOY = {
    "model": {"layers": 2, "width": 32, "heads": 2, "context": 32},
    "train": {"steps": 20, "batch_size": 8, "log_every": 1, "precision": "float32"},
    "mesh": {"data": 1},
}
GPT2 = {
    "mlp": "gelu",
    "norm": "layer",
    "qk_norm": False,
    "bias": "all",
    "positions": "learned",
    "tie_embeddings": True,
}


def prose(characters, seed=0):
    rng, text = random.Random(seed), ""
    while len(text) < characters:
        text += " ".join(rng.choices(WORDS, k=rng.randint(3, 9))) + ".\n"
    return text


def toy_config(data=(), /, **sections):
    return quillax.Config.from_preset().updated(TOY, {"data": {"paths": data}}, sections)


def toy_flags(data, /, **sections):
    """The flags for `toy_config`, with the mesh left to the devices at hand."""
    flags = ["--data", data]
    for layer in {**TOY, "mesh": {}}, sections:
        for section, values in layer.items():
            flags += [f"--{section}.{key}={value}" for key, value in values.items()]
    return flags


def toy_model(kernels=Kernels(), vocab_size=259, **settings):  # noqa: B008
    shape = {"layers": 2, "width": 32, "heads": 4, "context": 32, "mlp_ratio": 2} | settings
    return Transformer(quillax.ModelConfig(**shape), kernels, vocab_size=vocab_size)


def random_params(model, seed=0):
    """No weight is zero or one, so every part of the model affects the result."""
    rng = np.random.default_rng(seed)

    def draw(weight):
        noise = rng.normal(size=weight.shape).astype(np.float32)
        return noise * 1.5 * weight.shape[-1] ** -0.5 if weight.is_matrix else 0.7 + 0.3 * noise

    return map_weights(draw, model)


def assert_trees_close(actual, expected, tolerance):
    """Each array is within `tolerance` of the expected one's largest value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), wanted in pairs:
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max(), path


def start(*arguments, devices=1, env=None, through=(), **options):
    """The `quillax` command, as a child process."""
    flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
    return subprocess.Popen(
        [*through, sys.executable, "-m", "quillax", *map(str, arguments)],
        env=os.environ | flags | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        **options,
    )


def finish(process, status=0):
    """Its stdout and stderr, once it has ended with this status."""
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def metrics(run):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def losses(run):
    return [(row["step"], row["loss"]) for row in metrics(run)]


def saved_steps(run):
    return sorted(int(path.stem) for path in run.glob("checkpoints/*.json"))


def saved_state(run, step=None):
    """A checkpoint's arrays, read by Orbax alone."""
    import orbax.checkpoint as ocp

    path = run / "checkpoints" / str(step or saved_steps(run)[-1])
    reader = ocp.PyTreeCheckpointer()
    layout = reader.metadata(path).item_metadata.tree
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
    return reader.restore(path, restore_args=as_numpy)


def fit(folder, data, stop_after=None, /, **sections):
    return quillax.Trainer(toy_config(data, **sections), folder).fit(stop_after)


def assert_same_run(actual, expected):
    assert losses(actual) == losses(expected)
    assert_trees_close(saved_state(actual), saved_state(expected), 0)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def start_hosts(count, *arguments, **options):
    """One job of several processes, on loopback."""
    address = f"127.0.0.1:{free_port()}"
    job = f"--coordinator={address}", f"--num-processes={count}", "--peer-timeout=20"
    return [start(*arguments, *job, f"--process-id={n}", **options) for n in range(count)]


def snapshot(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def random_run(folder, tokenizer="bytes", seed=0, **settings):
    """A run folder whose checkpoint is `random_params`. Returns the model and those."""
    from quillax import sharding
    from quillax.saved.checkpoints import Checkpoints
    from quillax.saved.run_folder import History, Run, RunFolder

    if not isinstance(tokenizer, quillax.Tokenizer):
        tokenizer = quillax.load_tokenizer(tokenizer)
    model = Transformer.sized(toy_model(**settings).config, tokenizer.vocab_size, Kernels())
    run = RunFolder(folder)
    params = random_params(model, seed)
    run.write(Run(quillax.Config(model.config).resolved(), tokenizer, History(1, "", [])))
    checkpoints = Checkpoints(run)
    checkpoints.save(1, {"params": jax.device_put(params, sharding.named(sharding.make_mesh()))})
    checkpoints.wait()
    return model, params


def chat(*texts):
    """Turns of the user and the assistant."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
