"""The examples, and the manual's commands and Python, at toy size."""

import io
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import quillax
from quillax.cli import main, make_parser
from tests.helpers import TOY, chat, free_port, losses, prose, toy_flags, write_lines

ROOT = Path(__file__).parents[2]
SMALL = toy_flags("", train={"steps": 2}, model={"context": 128})[2:]
SMALLER = {
    r"hf:\S+": "imported",
    r"\bMODEL\b": "runs/book",
    r"s3://bucket/web/\*\.jsonl\.zst": "web/*",
    r"--data \.\.\.": "--data web/*",
    r"\$SLURM_ARRAY_TASK_ID": "0",
    r"tokenizer gpt2": "tokenizer bytes",
    r"--preset base-160m": "--seconds 0 --sequences 1",
    r"(steps|every|from-step) (\d+)000\b": r"\1 \2",
    r"steps \d\d+0\b|steps 50|flops 2e13": "steps 2",
    r"rope(,\w+)+| 256 512 1024": lambda found: "rope" * bool(found[1]),
    r",0.04|,2$": "",
}


def write_inputs(folder):
    for number, name in enumerate(
        "book.txt other.txt letters.txt tinyshakespeare.txt war-and-peace.txt corpus/a.txt "
        "web/a.txt code/a.py books/a.txt novels/a.txt news/a.txt".split()
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(prose(5000, number), "utf-8")
    write_lines(folder / "code.jsonl", [{"text": prose(5000)}])
    write_lines(folder / "chats.jsonl", [{"messages": chat(f"{n}?", "Hi")} for n in range(30)])
    write_lines(folder / "pairs.jsonl", [{"source": f"s{n}", "target": f"t{n}"} for n in range(4)])
    write_lines(folder / "prompts.jsonl", [{"prompt": "the"}, {"prompt": "春"}])
    questions = [{"goal": f"{n}", "sol1": "b", "sol2": "c", "label": 0} for n in range(6)]
    write_lines(folder / "piqa.jsonl", questions)


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """The files and models that the pages take for granted."""
    write_inputs(folder := tmp_path_factory.mktemp("given"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["train", "runs/book", "--data=book.txt", *SMALL]) == 0
        tuning = "finetune runs/tuned --from=runs/book --data=chats.jsonl"
        assert main(tuning.split()) == 0
        quillax.export("runs/tuned", "imported")
    return folder


@pytest.fixture(scope="module")
def paper(tmp_path_factory, shell):
    folder = tmp_path_factory.mktemp("paper")
    (folder / "book.txt").write_text(prose(100_000), "utf-8")
    flags = "book.txt", ".", "--steps=3", "--flops", 4e9, 8e9, 1.6e10, "--sizes", 16, 24, 32
    return folder, shell(sys.executable, ROOT / "examples/researcher.py", *flags, cwd=folder)


def test_the_researcher(paper):
    folder, output = paper
    assert [group["n"] for group in quillax.compare(folder / "ablation")] == [3, 3]
    assert "plugins:ParallelBlock" in output and "train --size" in output
    assert (folder / "figures/frontier.pdf").read_bytes().startswith(b"%PDF")


def test_the_engineer(tmp_path, shell):
    write_inputs(tmp_path)
    settings = toy_flags("", train={"steps": 160})[2:]
    script = "bash", ROOT / "examples/engineer.sh", "books", "code", 160, *settings
    output = shell(*script, cwd=tmp_path, env={"PORT": str(free_port())})
    assert f"Resuming from step {re.search('Stopped at step ([0-9]+)', output)[1]}." in output
    assert [step for step, _ in losses(tmp_path / "trunk")] == list(range(1, 161))
    assert [step for step, _ in losses(tmp_path / "cooled")] == list(range(81, 101))
    assert quillax.load(tmp_path / "model").config.model.width == TOY["model"]["width"]


def test_the_developer(tmp_path, given, shell):
    files = "chats.jsonl", "piqa.jsonl", "prompts.jsonl", tmp_path
    flags = "--model=imported", "--steps=2", f"--port={free_port()}"
    output = shell(sys.executable, ROOT / "examples/developer.py", *files, *flags, cwd=given)
    results = (tmp_path / "results.jsonl").read_text("utf-8").splitlines()
    assert len([json.loads(line)["text"] for line in results]) == 2
    expected = quillax.load(tmp_path / "run").chat(chat("Name a colour."), temperature=0)[0].text
    assert f"reply: {expected!a}" in output


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_a_page(page, given, request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(given, tmp_path / "work"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
    text = page.read_text("utf-8").replace("\\\n", "")
    for line in re.findall(r"^(?:\$ |srun )?quillax (.*)", text, re.MULTILINE):
        for pattern, smaller in SMALLER.items():
            line = re.sub(pattern, smaller, line)
        verb, target, *_ = words = shlex.split(line)
        if verb == "serve" or "--coordinator" in line or "/shared" in line:
            make_parser().parse_args(words)  # The examples start a server, and two hosts.
            continue
        if verb in ("train", "finetune", "prepare"):
            shutil.rmtree(target, ignore_errors=True)
        if verb in ("train", "sweep", "bench") and not {"--from", "--dry-run"} & {*words}:
            is_set = "--train.steps" in words or "--flops" in words
            words += [flag for flag in SMALL if not (is_set and "steps" in flag)]
        if "--flops" in words:  # The researcher's sweep stands in for it.
            words = [word for word in words if not word.startswith("--model")] + ["--dry-run"]
            shutil.copytree(request.getfixturevalue("paper")[0] / "isoflop", target)
        assert main(words) == 0, line

    names = {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        for written in re.findall(r'Trainer\(config, "(.*?)"', code):
            shutil.rmtree(written, ignore_errors=True)
        exec(code.replace('"steps": 200', '"steps": 2').replace('"small"', '"tiny"'), names)
