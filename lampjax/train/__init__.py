"""The Trainer, its state and history, and batched prediction."""

from lampjax.train.history import History
from lampjax.train.phase import Phase
from lampjax.train.predict import predict
from lampjax.train.state import TrainState
from lampjax.train.trainer import Trainer, count_updates

__all__ = ["History", "Phase", "TrainState", "Trainer", "count_updates", "predict"]
