import itertools
import json

import pytest

import quillax
from quillax.bulk import complete_file
from quillax.generate.options import Sampling
from tests.helpers import write_lines

SAMPLING = Sampling(seed=1, n=2, max_tokens=5)


def test_an_interrupted_file_resumes_to_the_same_results(random_model, tmp_path):
    texts = [f"prompt {number}" for number in range(20)]
    prompts = write_lines(tmp_path / "in.jsonl", [{"prompt": text} for text in texts])
    out = tmp_path / "out.jsonl"
    work = complete_file(random_model, prompts, SAMPLING, out)
    list(itertools.islice(work, 7))
    with pytest.raises(quillax.InputError, match="Another job"):
        next(complete_file(random_model, prompts, SAMPLING, out))
    work.close()
    out.write_bytes(out.read_bytes() + b'{"text": "cut sh')

    assert len(list(complete_file(random_model, prompts, SAMPLING, out))) == 33
    assert list(complete_file(random_model, prompts, SAMPLING, out)) == []
    expected = random_model.generate(texts, seed=1, n=2, max_tokens=5)
    assert [json.loads(line)["token_ids"] for line in out.read_bytes().splitlines()] == [
        each.token_ids for each in expected
    ]

    before = out.read_bytes(), prompts.read_bytes()
    for sampling, target in (Sampling(seed=2), out), (SAMPLING, prompts):
        with pytest.raises(quillax.InputError, match="something other"):
            next(complete_file(random_model, prompts, sampling, target))
    assert (out.read_bytes(), prompts.read_bytes()) == before


def test_a_line_may_be_a_conversation_and_a_bad_one_is_found_first(random_model, tmp_path):
    messages = [{"role": "user", "content": "hi"}]
    path = write_lines(tmp_path / "in.jsonl", [{"messages": messages}])
    expected = random_model.chat(messages, seed=1, n=2, max_tokens=5)
    assert list(complete_file(random_model, path, SAMPLING)) == expected
    write_lines(path, [{"prompt": "a"}] * 300 + [{"prompt": "a" * 65}])
    with pytest.raises(quillax.InputError, match=r"line 301.*65 tokens"):
        next(complete_file(random_model, path, SAMPLING))
