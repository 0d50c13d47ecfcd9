"""Clean environments, from a wheel and from git. These need a package index."""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from tests.helpers import toy_flags

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
UV = sys.executable, "-m", "uv", "--quiet"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, shell):
    """By way of a source distribution, so that a file missing from either shows."""
    shell(*UV, "build", ROOT, "--out-dir", folder := tmp_path_factory.mktemp("dist"))
    return next(folder.glob("*.whl"))


@pytest.fixture
def install(tmp_path, shell):
    """Makes the environment exactly this, and returns a function that runs its programs."""

    def run(program, *words):
        return shell(tmp_path / "env/bin" / program, *words, cwd=tmp_path, env={"PYTHONPATH": ""})

    def install(*wanted):
        shell(*UV, "venv", "--allow-existing", "--python", sys.executable, tmp_path / "env")
        shell(*UV, "pip", "install", "--exact", "--python", tmp_path / "env", *wanted)
        return run

    return install


def trains_and_generates(run, text_file):
    assert "val_loss" in run("quillax", "train", "run", *toy_flags(text_file))
    reply = run(
        "quillax", "generate", "run", "--prompt=a", "--max-tokens=5", "--ignore-eos", "--json"
    )
    assert len(json.loads(reply.splitlines()[-1])["token_ids"]) == 5


def test_a_wheel(install, wheel, text_file):
    trains_and_generates(install(wheel), text_file)


def test_git(install, tmp_path, text_file, shell):
    shutil.copytree(ROOT / "quillax", (clone := tmp_path / "clone") / "quillax")
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, clone)
    for words in "init", "add .", "-c user.name=test -c user.email=test commit -m test":
        shell("git", *words.split(), cwd=clone)
    trains_and_generates(install(f"git+{clone.as_uri()}"), text_file)
    (package,) = tmp_path.glob("env/lib/*/site-packages/quillax")
    assert (package / "py.typed").exists() and (package / "report/page.html").exists()


def test_the_lowest_versions(install, wheel, text_file, shell, tmp_path):
    extras = (f"--extra={name}" for name in ("bleu", "gguf", "report", "tensorboard"))
    lowest = "--resolution=lowest-direct", "--only-binary=:all:", f"--python={sys.executable}"
    pins = tmp_path / "lowest.txt"
    shell(*UV, "pip", "compile", ROOT / "pyproject.toml", *extras, *lowest, "-o", pins)
    run = install(wheel, "-r", pins)
    run("quillax", "tokenizer", "train", "own.json", "--data", text_file, "--vocab-size=270")
    run("quillax", "prepare", "tokens", "--data", text_file, "--data.tokenizer=own.json")
    trains_and_generates(run, "tokens")
    run("quillax", "export", "run", "hf")
    run("quillax", "export", "hf", "run.gguf", "--format=gguf")
    run("quillax", "report", "run", "--out=run.html")


def test_each_extra_alone(install, wheel, trained_run, tmp_path):
    model = trained_run[0]
    uses = {
        "bleu": "import quillax.evaluate.bleu, sacrebleu",
        "gcs": "import gcsfs, quillax.common.files",
        "gguf": f"import quillax; quillax.export('{model}', 'a.gguf', 'gguf')",
        "lm-eval": f"from quillax.harness import QuillaxLM; QuillaxLM('{model}')",
        "report": f"import quillax; quillax.write_report('{model}', 'a.html')",
        "s3": "import s3fs, quillax.common.files",
        "tensorboard": "import tensorboardX; tensorboardX.SummaryWriter('logs').close()",
        "wandb": "import wandb; wandb.Settings(console='off', x_disable_meta=True)",
    }
    assert EXTRAS.keys() - uses.keys() == {"cuda", "cuda12", "tpu", "dev", "parity"}
    for extra, use in uses.items():
        install(f"{wheel}[{extra}]")("python", "-c", use)
