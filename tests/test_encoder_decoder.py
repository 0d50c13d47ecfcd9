import json
import random

import numpy as np
import pytest

import quillax
from quillax.batch import UNSCORED
from quillax.cli import main
from quillax.data.batching.batches import Batches
from quillax.data.packed_corpus import open_data
from quillax.serve.server import Server
from tests.generate.test_engine import END, prompt
from tests.helpers import assert_same_run, chat, fit, random_run, toy_config, write_lines
from tests.numpy_model import numpy_logits, token_losses

SHAPE = {"architecture": "encoder-decoder", "context": 80}
WORDS = {"eins": "one", "zwei": "two", "drei": "three", "fünf": "5"}


def pairs(count, seed=0):
    rng = random.Random(seed)
    sentences = (rng.choices(list(WORDS), k=rng.randint(1, 5)) for _ in range(count))
    return [{"source": " ".join(s), "target": " ".join(map(WORDS.get, s))} for s in sentences]


def write_sides(folder, records, newline="\n", encoding="utf-8"):
    for side in "source", "target":
        (folder / side).write_text(
            "".join(r[side] + "\n" for r in records), encoding, None, newline
        )
    return {"paths": [folder / "source"], "targets": [folder / "target"]}


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paired") / "run"
    model, params = random_run(folder, kv_heads=2, positions="learned", **SHAPE)
    loaded = quillax.load(folder, "float32")
    loaded.folder = folder
    loaded.reference = lambda source, ids: numpy_logits(model, params, [END, *ids], [END, *source])
    return loaded


def test_greedy_output_equals_a_full_pass_in_any_company(lm):
    sources = [prompt(length) for length in (70, 1, 20, 0)] + [prompt(20)[:9]]
    options = {"temperature": 0, "max_tokens": 100, "ignore_eos": True, "repetition_penalty": 1.3}
    for some in sources, sources[2:3], sources[4:]:
        for source, made in zip(some, lm.generate(some, **options), strict=True):
            assert (len(made.token_ids), made.finish_reason) == (79, "length")
            for at, logits in enumerate(lm.reference(source, made.token_ids[:-1])):
                for token in {END, *made.token_ids[:at]}:  # The source is not penalised.
                    logits[token] *= 1.3 if logits[token] < 0 else 1 / 1.3
                assert logits[made.token_ids[at]] > logits[:257].max() - 1e-3


def test_beams_score_what_a_full_pass_does_alone_or_together(lm):
    sources, options = [prompt(n) for n in (5, 60, 9, 3, 30)], {"beams": 16, "max_tokens": 7}
    together = lm.generate(sources, **options)
    for source, made in zip(sources, together, strict=True):
        ids = made.token_ids + [END] * (made.finish_reason == "stop")
        expected = -token_losses(lm.reference(source, ids[:-1]), ids).mean()
        assert made.score == pytest.approx(expected, abs=1e-4)
        assert lm.generate([source], **options)[0].token_ids == made.token_ids


def test_packed_pairs_score_as_they_do_apart(lm, tmp_path):
    records = pairs(9)
    score, each = lm.evaluate(write_lines(tmp_path / "a.jsonl", records)), []
    for record in records:
        source, target = (list(record[side].encode()) for side in ("source", "target"))
        each += token_losses(lm.reference(source, target), [*target, END]).tolist()
    assert (score.tokens, score.loss) == (len(each), pytest.approx(np.mean(each), rel=1e-5))


def test_what_it_cannot_do_is_refused_by_name(lm, tmp_path):
    for call in (
        lambda: Server(lm),
        lambda: lm.chat(chat("Hi")),
        lambda: lm.likelihoods([("a", "b")]),
        lambda: quillax.export(lm.folder, tmp_path / "out"),
        lambda: quillax.export(lm.folder, tmp_path / "out", "gguf"),
    ):
        with pytest.raises(quillax.InputError, match=r"architecture.*encoder-decoder"):
            call()
    with pytest.raises(quillax.InputError, match="80 tokens and a start token"):
        lm.generate([prompt(80)])


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_aligned_files_equal_records(tmp_path, newline, encoding):
    records = [
        *pairs(40),
        {"source": "a\u2028b\x0cc", "target": "d"},
        {"source": "", "target": "e"},
    ]
    sides = write_sides(tmp_path, records, newline, encoding)
    (tmp_path / "source").write_text((tmp_path / "source").read_text(encoding) + " \n\n", encoding)
    configs = toy_config(write_lines(tmp_path / "a.jsonl", records)), toy_config(data=sides)
    first, second = (open_data(each.updated({"model": SHAPE})) for each in configs)
    assert first.fingerprint == second.fingerprint


def test_an_epoch_teaches_each_target_once_beside_its_source(tmp_path):
    records = pairs(60)
    config = toy_config(data=write_sides(tmp_path, records) | {"validation": 0}, model=SHAPE)
    corpus = open_data(config)
    size = {
        "sequence_length": corpus.packed_length,
        "batch_size": len(corpus.sources[0].tokens.rows),
    }
    tokens, targets = Batches(corpus, config.updated({"train": size})).at(1)
    found = [
        {
            "source": corpus.tokenizer.decode(
                tokens.source.ids[row, tokens.source.segments[row] == n]
            ),
            "target": corpus.tokenizer.decode(targets[row, tokens.segments[row] == n]),
        }
        for row in range(len(targets))
        for n in set(tokens.segments[row, targets[row] != UNSCORED])
    ]
    assert sorted(map(str, found)) == sorted(map(str, records))


def test_bad_pairs_are_named(tmp_path, text_file):
    sides = write_sides(tmp_path, pairs(5))
    (tmp_path / "target").write_text("one\ntwo\n")
    wrong = write_lines(tmp_path / "a.jsonl", [*pairs(2), {"source": "a", "target": None}])
    long = write_lines(tmp_path / "b.jsonl", [{"source": "a" * 80, "target": "b"}])
    for data, message in [
        (sides, "has 5 lines, but .* has 2"),
        ({"paths": [text_file]}, "--data.targets"),
        ({"paths": [wrong]}, "line 3: expected text"),
        ({"paths": [long]}, "1 dropped as over 79 tokens"),
    ]:
        with pytest.raises(quillax.InputError, match=message):
            open_data(toy_config(data=data, model=SHAPE))
    with pytest.raises(quillax.InputError, match=r"data\.targets needs model\.architecture"):
        open_data(toy_config(data=sides))


@pytest.mark.slow
def test_it_learns_to_translate_and_resumes_exactly(tmp_path, capsys):
    data = write_lines(tmp_path / "pairs.jsonl", pairs(2000))
    quillax.train_tokenizer(tmp_path / "bpe.json", quillax.DataConfig(paths=[data]), 300)
    settings = {
        "model": SHAPE | {"positions": "sinusoidal", "dropout": 0.02},
        "data": {"tokenizer": tmp_path / "bpe.json"},
        "train": {"steps": 150, "label_smoothing": 0.1},
    }
    result = fit(tmp_path / "run", data, **settings)
    fit(tmp_path / "again", data, 70, **settings), fit(tmp_path / "again", data, **settings)
    assert_same_run(tmp_path / "again", tmp_path / "run")
    assert result.val_loss < 0.3

    sides = write_sides(tmp_path, pairs(20, seed=1))
    flags = f"--data={sides['paths'][0]}", f"--data.targets={sides['targets'][0]}", "--json"
    assert main(["eval", str(tmp_path / "run"), "--precision=float32", *flags]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["bleu"] > 90 and printed["pairs"] == 20 and "13a" in printed["bleu_signature"]
    assert main(["inspect", "batch", str(tmp_path / "run")]) == 0
    assert 'from "<|endoftext|>' in capsys.readouterr().out
