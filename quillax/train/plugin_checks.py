"""What a plug-in must pass before it trains. Quillax's own parts are tested instead."""

from quillax.config import Config
from quillax.model import Transformer
from quillax.train.objective_check import check_objective


def check_plugins(config: Config, model: Transformer) -> None:
    check_objective(config, model)
