import inspect
import os

import pytest

import quillax

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
# The hub's client raises OverflowError at a timeout above 24 days, which some mirrors set.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86_400))


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def trained_tokenizer(tmp_path_factory, text_file):
    path = tmp_path_factory.mktemp("tokenizer") / "bpe.json"
    quillax.train_tokenizer(path, quillax.DataConfig(paths=[text_file, inspect.__file__]), 700)
    return path
