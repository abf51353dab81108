"""Metrics of a whole data set, which do not depend on how it is cut into batches."""

from lampjax.metrics.classification import (
    accuracy,
    confusion_matrix,
    f1,
    perplexity,
    precision,
    recall,
)
from lampjax.metrics.metric import Metric, gathered, mean

__all__ = [
    "Metric",
    "accuracy",
    "confusion_matrix",
    "f1",
    "gathered",
    "mean",
    "perplexity",
    "precision",
    "recall",
]
