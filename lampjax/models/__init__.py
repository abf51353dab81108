"""GPT-2, BERT and ResNet: classes to train from scratch, and functions that load published ones."""

from lampjax.models.decoder import GPT2
from lampjax.models.encoder import BERT
from lampjax.models.published import bert, gpt2, resnet
from lampjax.models.vision import ResNet

__all__ = ["BERT", "GPT2", "ResNet", "bert", "gpt2", "resnet"]
