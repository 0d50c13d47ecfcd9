"""What a plug-in must pass before it trains. Quillax's own parts are tested instead."""

from quillax.config import Config
from quillax.model import Transformer
from quillax.train.objective_check import check_objective
from quillax.train.optimizer_check import check_optimizer


def check_plugins(config: Config, model: Transformer) -> None:
    check_optimizer(config.optimizer, model)
    check_objective(config, model)
