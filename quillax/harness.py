"""Our models in lm-eval. Run as a module, this is its command line with `--model quillax`."""

from collections.abc import Sequence
from typing import Any

from quillax.common.files import PathLike
from quillax.config import InferencePrecision
from quillax.errors import missing_extra
from quillax.language_model import LanguageModel, load

try:
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError:
    raise missing_extra("lm-eval", "lm-eval") from None

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@register_model("quillax")
class QuillaxLM(LM):
    """`pretrained` is a loaded model or where to find one. lm-eval's batch size is ignored."""

    def __init__(
        self,
        pretrained: LanguageModel | PathLike,
        precision: InferencePrecision | None = None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.lm = (
            pretrained if isinstance(pretrained, LanguageModel) else load(pretrained, precision)
        )

    def loglikelihood(self, requests: Sequence[Any], **_: Any) -> list[Any]:
        return self.lm.likelihoods([request.args for request in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        tokenizer = self.lm.tokenizer
        pairs, owners = [], []
        for number, request in enumerate(requests):
            windows = get_rolling_token_windows(
                tokenizer.encode(request.args[0]), tokenizer.end_of_text, self.lm.context, 1
            )
            for window in windows:
                pairs.append(make_disjoint_window(window))
                owners.append(number)
        totals = [0.0] * len(requests)
        for number, result in zip(owners, self.lm.likelihoods(pairs), strict=True):
            totals[number] += result.log_probability
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        prompts = []
        for prompt, given in (request.args for request in requests):
            kwargs: Any = normalize_gen_kwargs(given)
            max_tokens = min(kwargs["max_gen_toks"], self.lm.context // 2)
            stop = [text for text in kwargs["until"] if text]
            options = {"temperature": 0, "max_tokens": max_tokens, "stop": stop}
            options |= {key: kwargs[key] for key in _SAMPLING_KEYS if key in kwargs}
            room = self.lm.context - max_tokens  # A longer prompt loses its first tokens.
            ids = self.lm.prompt_ids(prompt, limited=False)[-room:]
            prompts.append((ids, self.lm.sampling(options)))
        return [completion.text for completion in self.lm.complete(prompts)]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    from quillax.model.kernels.runtime import tune_process

    tune_process()
    cli_evaluate()
