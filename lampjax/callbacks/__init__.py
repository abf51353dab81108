"""Callbacks for `Trainer.fit`, which call your own functions or write logs as training goes on."""

from lampjax.callbacks.csv_log import CSV
from lampjax.callbacks.every import Every
from lampjax.callbacks.tensorboard_log import TensorBoard
from lampjax.train.callback import STOP, Callback, Run

__all__ = ["CSV", "STOP", "Callback", "Every", "Run", "TensorBoard"]
