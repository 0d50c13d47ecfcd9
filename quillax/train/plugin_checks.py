"""What a plug-in must pass before it trains. Quillax's own parts are tested instead."""

from quillax.config import Config
from quillax.model import Transformer
from quillax.model.checks import check_parts
from quillax.train.objective_check import check_objective
from quillax.train.optimizer_check import check_optimizer


def check_plugins(config: Config, model: Transformer, *, is_new_run: bool) -> None:
    if is_new_run:  # A run that started before these checks existed can still be resumed.
        check_parts(config.model)
        check_optimizer(config.optimizer, model)
    check_objective(config, model)
