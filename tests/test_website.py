"""The checks that the site's build makes can fail. CI builds the site itself."""

import pytest

import lampjax as lj
from website import check, reference


def scaled(x, by=2.0):
    """Multiplies a tensor.

    Args:
        x: Any tensor.
        factor: A number.
    """


def test_every_public_docstring_is_complete():
    assert check.findings() == []


def test_a_new_name_needs_a_full_docstring_and_a_page(monkeypatch):
    monkeypatch.setattr(lj, "scaled", scaled, raising=False)
    assert [line.split(": ")[1] for line in check.findings()] == [
        "lj.scaled describes factor, which it does not take",
        "lj.scaled does not describe by",
        "lj.scaled does not say what it returns",
    ]
    with pytest.raises(ValueError, match="lj.scaled is on no page"):
        reference.names_by_page()


def test_a_new_method_needs_a_docstring(monkeypatch):
    monkeypatch.setattr(lj.Trainer, "tune", lambda self: None, raising=False)
    assert [line.split(": ")[1] for line in check.findings()] == [
        "lj.Trainer.tune has no docstring"
    ]
