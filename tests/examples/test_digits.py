import re

import pytest

from lampjax.examples import digits


def test_it_reaches_the_same_accuracy_in_every_precision(capsys):
    pytest.importorskip("sklearn")

    def accuracy(*options):
        digits.main([*options])
        out, progress = capsys.readouterr()
        assert "epoch 40/40" in progress
        return float(re.fullmatch(r"test accuracy (0\.9\d\d)", out.splitlines()[-1])[1])

    full = accuracy()
    assert full >= 0.97
    for precision in ("bfloat16", "float16"):
        assert accuracy("--precision", precision) == pytest.approx(full, abs=0.01)
