import re
from pathlib import Path

import pytest

from tests.helpers import chat, write_lines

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
