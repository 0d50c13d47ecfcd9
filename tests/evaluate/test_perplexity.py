import json
import math

import numpy as np
import pytest

import quillax
from quillax.evaluate.perplexity import Scorer
from tests.helpers import random_params, toy_model
from tests.numpy_model import numpy_logits, token_losses

BYTES = quillax.load_tokenizer("bytes")
MODEL = toy_model()
PARAMS = random_params(MODEL)


def one_token_at_a_time(document, stride):
    ids, losses = [BYTES.end_of_text, *document], []
    for target in range(1, len(ids)):
        start = stride * max(0, math.ceil((target - 32) / stride))
        logits = numpy_logits(MODEL, PARAMS, ids[start:target])[-1:]
        losses.append(token_losses(logits, [ids[target]])[0])
    return losses


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("stride", [32, 7])
def test_each_token_is_scored_once(stride, rows):
    rng = np.random.default_rng(0)
    documents = [rng.integers(0, 256, size).tolist() for size in (100, 1, 32, 5, 33, 9)]
    stream = np.concatenate([[BYTES.end_of_text, *document] for document in documents])
    score = Scorer(MODEL, BYTES, 32, rows).score(PARAMS, np.array_split(stream, 7), stride)
    expected = np.concatenate([one_token_at_a_time(document, stride) for document in documents])
    assert score.tokens == 180
    assert score.perplexity == pytest.approx(math.exp(expected.mean()), 1e-5)


def test_a_uniform_model_scores_its_vocabulary_size_and_bits_count_bytes():
    tokenizer = quillax.Tokenizer.from_tokens("toy", [*BYTES.tokens[:256], "é".encode()])
    model = toy_model(vocab_size=260)
    params = PARAMS | {"head": 0 * PARAMS["head"]}
    score = Scorer(model, tokenizer, 32).score(params, [np.array(tokenizer.encode("é" * 50 + "e"))])
    assert (score.tokens, score.perplexity) == (51, pytest.approx(260, 1e-5))
    assert score.bits_per_byte == pytest.approx(51 * math.log2(260) / 101, 1e-5)


def test_validation_equals_eval_on_the_same_text(tmp_path, trained_run, text_file):
    folder, result = trained_run
    whole = text_file.read_bytes()
    (tmp_path / "tail.txt").write_text(
        whole[int(len(whole) * 0.95) :].decode(errors="ignore"), "utf-8"
    )
    score = quillax.load(folder, "float32").evaluate(tmp_path / "tail.txt")
    assert score.loss == pytest.approx(result.val_loss, 1e-6)
    assert score.bits_per_byte == pytest.approx(result.val_bits_per_byte, 1e-6)


def test_documents_are_scored_apart(tmp_path, trained_run):
    model, texts = quillax.load(trained_run[0], "float32"), ["the cat sat.", "a dog ran under 春风"]
    (tmp_path / "two.jsonl").write_text("\n".join(json.dumps({"body": text}) for text in texts))
    ids = [[BYTES.end_of_text, *text.encode()] for text in texts]
    expected = np.concatenate([token_losses(model.logits(each[:-1]), each[1:]) for each in ids])
    assert model.evaluate(tmp_path, text_key="body").loss == pytest.approx(expected.mean(), 1e-5)
