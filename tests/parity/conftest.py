import inspect
import os

import pytest

import quillax

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_DATASETS_OFFLINE"] = "1"


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def trained_tokenizer(tmp_path_factory, text_file):
    path = tmp_path_factory.mktemp("tokenizer") / "bpe.json"
    quillax.train_tokenizer(path, quillax.DataConfig(paths=[text_file, inspect.__file__]), 700)
    return path
