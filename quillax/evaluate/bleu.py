"""BLEU (Papineni et al. 2002), as sacreBLEU computes it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from quillax.common.console import progress
from quillax.config import DataConfig
from quillax.data.batching.pairs import read_pairs
from quillax.data.storage.preparation import text_files
from quillax.errors import InputError, missing_extra
from quillax.evaluate.options import BleuOptions
from quillax.generate.options import Completion

_HAN = re.compile("[\u4e00-\u9fff]")


@dataclass(frozen=True)
class Bleu:
    bleu: float
    pairs: int
    bleu_signature: str
    """sacreBLEU's record of its settings. Scores compare only if these are the same."""


def bleu(
    complete: Callable[..., Iterator[Completion]],
    data: DataConfig,
    options: BleuOptions,
    max_tokens: int,
) -> Bleu:
    try:
        from sacrebleu.metrics import BLEU
    except ImportError:
        raise missing_extra("BLEU", "bleu") from None

    pairs = [pair for pair in read_pairs(text_files(data.paths), data) if all(map(str.strip, pair))]
    if not pairs:
        raise InputError("There is no pair with text on both sides.")
    sources, references = map(list, zip(*pairs, strict=True))
    search = {"beams": options.beams, "length_penalty": options.length_penalty}
    outputs = []
    with progress("translating", len(pairs)) as report:
        for completion in complete(sources, max_tokens=max_tokens, **search):
            outputs.append(completion.text)
            report(len(outputs))

    # Chinese has no spaces, so the usual rule would take a clause for one word.
    text = "".join(references)
    is_chinese = len(_HAN.findall(text)) > len(text) / 4
    metric = BLEU(tokenize=options.bleu_tokenizer or ("zh" if is_chinese else "13a"), force=True)
    score = metric.corpus_score(outputs, [references]).score
    return Bleu(score, len(pairs), str(metric.get_signature()))
