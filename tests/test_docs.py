import re
import shlex
from pathlib import Path

import pytest

from quillax.cli import main
from tests.helpers import chat, toy_flags, write_lines

DOCS = Path(__file__).parent.parent / "docs"


def test_the_python_examples_run(tmp_path, text_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "book.txt", "other.txt":
        (tmp_path / name).write_bytes(text_file.read_bytes())
    write_lines(tmp_path / "chats.jsonl", [{"messages": chat("Hello", "Hi")}])
    write_lines(tmp_path / "piqa.jsonl", [{"goal": "a", "sol1": "b", "sol2": "c", "label": 0}])
    names = {}
    for page in "training.md", "generation.md", "pretrained.md", "scaling.md":
        for code in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL):
            shorter = (
                '{"steps": 2}, mesh={"data": 1}'
                if page == "training.md"
                else '{"steps": 2}, "mesh": {"data": 1}'
            )
            exec(code.replace('{"steps": 200}', shorter).replace('"small"', '"tiny"'), names)
    assert names["result"].step == 2
    assert float(names["metrics"].loss) == pytest.approx(5.557, abs=1e-3)
    assert names["lm"].tokenizer.decode(names["ids"]) == "Once"


def test_the_architectures_examples_and_the_walkthrough_run(tmp_path, text_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_bytes(text_file.read_bytes())
    write_lines(
        tmp_path / "pairs.jsonl", [{"source": f"s{n}", "target": f"t{n}"} for n in range(4)]
    )
    small = [
        flag
        for flag in toy_flags("", train={"steps": 2}, mesh={"data": 1})[2:]
        if "context" not in flag
    ]
    assert main(["train", "runs/book", "--data=book.txt", *small]) == 0
    for page in "architectures.md", "walkthrough.md":
        text = (DOCS / page).read_text("utf-8").replace("\\\n", "").replace("MODEL", "runs/book")
        for line in re.findall(r"^(?:\$ )?quillax (.*)", text, re.MULTILINE):
            words = shlex.split(re.sub(r"rope(,\w+)+", "rope", line).replace(" 256 512 1024", ""))
            assert main(words + small * (words[0] in ("train", "sweep"))) == 0, line
        for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(code, {})


def test_links_lead_somewhere():
    for page in [*DOCS.glob("*.md"), DOCS.parent / "README.md"]:
        for path, heading in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path
            assert target.exists(), (page, path)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
