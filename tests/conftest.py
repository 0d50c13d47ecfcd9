import logging
import math
import os

import pytest
from hypothesis import settings

# Before JAX is imported. Child processes get one device unless a test asks for more.
ON_GPU = bool(os.environ.get("QUILLAX_TEST_GPU"))
os.environ["JAX_PLATFORMS"] = "cuda,cpu" if ON_GPU else "cpu"
if ON_GPU:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Workers and children share the GPU.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # The references need true float32.
os.environ.setdefault("QUILLAX_TEST_DEVICES", "8")
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=" + os.environ["QUILLAX_TEST_DEVICES"]
)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, worker_id):
    """One cache for all workers, so that each program is compiled once."""
    base = tmp_path_factory.getbasetemp()
    os.environ["QUILLAX_CACHE"] = str((base if worker_id == "master" else base.parent) / "cache")
    from quillax.model.kernels import runtime

    runtime.enable_compile_cache()
    runtime.tune_process()


@pytest.fixture(autouse=ON_GPU)
def gpus_at_hand(monkeypatch):
    """Only CPU devices can be simulated, so a test that needs more GPUs is skipped."""
    import jax

    from quillax import sharding

    make_mesh = sharding.make_mesh

    def make_or_skip(shape=(1, 1, 1, 1), **options):
        if math.prod(shape) > jax.device_count():
            pytest.skip(f"It needs {math.prod(shape)} devices.")
        return make_mesh(shape, **options)

    monkeypatch.setattr(sharding, "make_mesh", make_or_skip)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    from tests.helpers import prose

    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(prose(20_000), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, text_file):
    """A finished run, and its result. Tests must not change it."""
    import quillax
    from tests.helpers import toy_config

    folder = tmp_path_factory.mktemp("trained") / "run"
    return folder, quillax.Trainer(toy_config(text_file, train={"steps": 60}), folder).fit()


@pytest.fixture
def compilations(caplog):
    """A function that lists the programs compiled since it was last called."""
    import jax

    def take():
        found = [message for message in caplog.messages if message.startswith("Compiling")]
        caplog.clear()
        return found

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        yield take


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """A loaded chat model with random weights, its `folder`, and `reference` logits in NumPy."""
    import quillax
    from quillax.chat.chat_template import with_template
    from tests.helpers import random_run
    from tests.numpy_model import numpy_logits

    folder = tmp_path_factory.mktemp("random") / "run"
    tokenizer = with_template(quillax.load_tokenizer("bytes"))
    model, params = random_run(folder, tokenizer, kv_heads=2, context=64)
    loaded = quillax.load(folder, "float32")
    loaded.folder, loaded.reference = folder, lambda ids: numpy_logits(model, params, list(ids))
    return loaded
