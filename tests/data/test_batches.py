import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quillax
from quillax.cli import main
from quillax.data.batching.batches import Batches
from quillax.data.batching.shuffle import interleaved, permuted
from quillax.data.corpus import Corpus, CorpusSource
from quillax.data.storage.stream import ArrayFile, TokenStream
from tests.data.helpers import corpus, write_jsonl
from tests.helpers import losses, metrics, prose, toy_config
from tests.numpy_model import token_losses

WIDE = quillax.Tokenizer.from_tokens("wide", [b"x"] * 60_000)


def numbered(folder, sizes, rows=None, **sections):
    """Batches of shards in which each token is its own position."""
    files, edges = [], np.cumsum([0, *sizes])
    for first, size in zip(edges, sizes, strict=False):
        np.arange(first, first + size, dtype="<u2").tofile(folder / f"{first}.bin")
        files.append(ArrayFile(str(folder / f"{first}.bin"), np.dtype("<u2"), size))
    source = CorpusSource("numbers", 1.0, TokenStream(files))
    return Batches(Corpus(WIDE, [source], [], "", ["0"]), toy_config(**sections), rows=rows)


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(permuted(np.arange(size), size, np.full(size, key, np.uint64))) == list(
        range(size)
    )


def test_the_shuffle_is_global_and_even():
    order = permuted(np.arange(10_000), 10**9, np.zeros(10_000, np.uint64))
    assert np.bincount(order // 10**8) == pytest.approx([1000] * 10, rel=0.1)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.03
    firsts = permuted(np.zeros(7000), 7, np.arange(7000, dtype=np.uint64))
    assert np.bincount(firsts) == pytest.approx([1000] * 7, rel=0.1)


@given(st.lists(st.floats(0.001, 1), min_size=1, max_size=6), st.sampled_from([0, 10**12]))
def test_mixing_keeps_its_proportions_and_skips_nothing(weights, first):
    by_source = list(interleaved(first + np.arange(500), weights))
    assert sorted(np.concatenate([rows for rows, _ in by_source])) == list(range(500))
    for weight, (rows, numbers) in zip(weights, by_source, strict=True):
        assert abs(len(rows) - 500 * weight / sum(weights)) <= len(weights)
        assert (np.diff(numbers) == 1).all()


@pytest.mark.parametrize("sizes", [[33], [31, 33, 8 * 32 + 5], [5, 1, 1, 700], [3] * 200])
def test_batches_are_full_and_shifted_and_each_epoch_has_every_token(tmp_path, sizes):
    batches, total = numbered(tmp_path, sizes), sum(sizes)
    made = [batches.at(step) for step in range(1, 10)]
    ids = np.concatenate([batch.tokens.ids for batch in made])
    assert ids.shape == (72, 32)
    np.testing.assert_array_equal(ids, (ids[:, :1] + np.arange(32)) % total)
    np.testing.assert_array_equal(
        np.concatenate([batch.targets for batch in made]), (ids + 1) % total
    )
    epochs = ids[: 3 * -(-total // 32)].reshape(3, -1)
    assert [len(set(epoch)) for epoch in epochs] == [total] * 3
    assert (epochs[0] != epochs[1]).any()


def test_no_full_window_is_refused(tmp_path):
    with pytest.raises(quillax.InputError, match=r"has 32 tokens.*at least 33"):
        numbered(tmp_path, [31, 1])


def test_a_batch_depends_only_on_seed_and_step(tmp_path):
    first, again = numbered(tmp_path, [50_000]), numbered(tmp_path, [50_000], np.array([1, 6]))
    wanted = first.at(10**9).targets
    again.at(1)
    np.testing.assert_array_equal(again.at(10**9).targets, wanted[[1, 6]])
    assert (numbered(tmp_path, [50_000], train={"seed": 1}).at(10**9).targets != wanted).all()


def test_isolated_documents(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["abcdefghij"[:n] for n in range(1, 11)] * 9)
    config = toy_config(data={"isolate_documents": True})
    tokens, _ = Batches(corpus(path, validation=0), config).at(1)
    for ids, positions, segments in zip(*tokens[:3], strict=True):
        for segment in set(segments):
            assert positions[segments == segment].tolist() == list(
                range((segments == segment).sum())
            )
        np.testing.assert_array_equal(np.diff(segments), ids[1:] == 256)


def test_a_mixture_trains_and_can_be_inspected(tmp_path, capsys):
    (tmp_path / "words.txt").write_text(prose(9000), "utf-8")
    (tmp_path / "digits.txt").write_text("0123456789" * 90)
    paths, run = [str(tmp_path / "words.txt"), str(tmp_path / "digits.txt")], tmp_path / "run"
    trainer = quillax.Trainer(toy_config(paths, data={"weights": [3, 1]}), run)
    trainer.fit(stop_after=19)
    before_last = quillax.load(run, "float32")
    result = trainer.fit()

    by_source = metrics(run)[-1]["val_loss_by_source"]
    assert result.val_loss == pytest.approx(0.75 * by_source[paths[0]] + 0.25 * by_source[paths[1]])
    assert metrics(run)[-1]["epochs_by_source"][paths[1]] == pytest.approx(20 * 2 / 27)

    capsys.readouterr()
    assert main(["inspect", "batch", str(run), "--step", "20", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["source"] for row in rows] == [paths["012" in row["text"]] for row in rows]
    assert sum(row["source"] == paths[1] for row in rows) == 2
    # These are the very rows that were trained on.
    each = [token_losses(before_last.logits(r["token_ids"][:-1]), r["token_ids"][1:]) for r in rows]
    assert losses(run)[-1] == (20, pytest.approx(np.mean(each), 1e-5))
