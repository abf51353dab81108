"""Trains a classifier on scikit-learn's handwritten digits: python -m lampjax.examples.digits"""

import argparse
from typing import Any

import jax
import numpy.typing as npt
import optax

import lampjax as lj
from lampjax import nn


class Classifier(lj.Module):
    def __init__(self, width: int) -> None:
        self.hidden = nn.Linear(64, width)
        self.norm = nn.BatchNorm(width)
        self.head = nn.MLP([width, width, 10], dropout=0.2)

    def __call__(self, params: lj.Params, x: lj.TensorLike) -> lj.Variable:
        return self.head(params, self.norm(params, self.hidden(params, x)).relu())


def load() -> list[npt.NDArray[Any]]:
    """Training images, test images, training labels and test labels; a quarter is held out."""
    try:
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split
    except ModuleNotFoundError:
        raise SystemExit("This example needs scikit-learn: pip install scikit-learn") from None
    pixels, labels = load_digits(return_X_y=True)
    return train_test_split(pixels / 16, labels, test_size=0.25, random_state=0, stratify=labels)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a classifier on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--precision", choices=["bfloat16", "float16"])
    options = parser.parse_args(argv)
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    x, x_test, y, y_test = load()
    batches = lj.data.Batches((x, y), size=64, shuffle=True, drop_last=True)
    model = Classifier(128)

    def loss(
        params: lj.Params, x: jax.Array, y: jax.Array
    ) -> tuple[lj.Variable, dict[str, lj.Variable]]:
        logits = model(params, x)
        accuracy = (logits.argmax(-1) == y).mean()
        return lj.softmax_cross_entropy(logits, y, label_smoothing=0.1), {"accuracy": accuracy}

    rate = optax.cosine_decay_schedule(5e-3, options.epochs * len(batches))
    trainer = lj.Trainer(loss, optax.adamw(rate), precision=options.precision)
    state = trainer.init(model.init(jax.random.key(0)), jax.random.key(1))
    state, _ = trainer.fit(state, batches, epochs=options.epochs)
    scores = trainer.evaluate(state.params, [(x_test, y_test)])
    print(f"test accuracy {scores['accuracy']:.3f}")


if __name__ == "__main__":
    main()
