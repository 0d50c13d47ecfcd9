"""Which settings may change when a run resumes."""

from quillax.config import BUDGETS, Config
from quillax.data.corpus import Corpus
from quillax.errors import InputError
from quillax.saved.run_folder import Run

# These decide where and how the work is done, not what it computes.
_FREE = {
    "train": {"micro_batch_size", "log_every", "eval_every", "save_every", "keep"},
    "mesh": {"data", "fsdp", "context", "tensor"},
    # The data's fingerprint stands in for these.
    "data": {"paths", "tokenizer", "text_key", "encoding"},
}


def continued(config: Config, run: Run) -> Config:
    """`config`, with what it leaves open read from the run. Any real change is refused."""
    asked, differences = config.to_dict(), []
    for section, saved in run.config.to_dict().items():
        for key in sorted(saved.keys() - _FREE.get(section, set())):
            old, new = saved[key], asked[section][key]
            if new is None and key not in BUDGETS and not _is_path(key, old):
                asked[section][key] = old
            elif _comparable(config, key, new) != _comparable(run.config, key, old):
                differences.append(f"{section}.{key.replace('_', '-')} was {old}, now {new}")
    if differences:
        raise InputError(
            f"This folder holds a run with other settings: {'; '.join(differences)}.\n"
            "Use the same ones to resume, or name a new folder."
        )
    return Config().updated(asked)


def check_same_data(corpus: Corpus, run: Run) -> None:
    if corpus.tokenizer.fingerprint != run.tokenizer.fingerprint:
        raise InputError(f"This run's tokenizer is {run.tokenizer}, not {corpus.tokenizer}.")
    if corpus.fingerprint != run.data_fingerprint:
        raise InputError(
            f"This run was trained on other data: its fingerprint was {run.data_fingerprint}, "
            f"now {corpus.fingerprint}.\nUse the same data to resume, or name a new folder."
        )


def _is_path(key: str, value: object) -> bool:
    return key == "validation" and isinstance(value, str)


def _comparable(config: Config, key: str, value: object) -> object:
    if key == "mlp_ratio":
        return config.model.hidden_width
    return "any path" if _is_path(key, value) else value
