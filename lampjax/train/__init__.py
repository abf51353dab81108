"""The Trainer, its state and history, and batched prediction."""

from lampjax.train.history import History
from lampjax.train.prediction import predict
from lampjax.train.state import TrainState
from lampjax.train.trainer import Trainer

__all__ = ["History", "TrainState", "Trainer", "predict"]
