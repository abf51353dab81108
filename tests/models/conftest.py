import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.models.make_references import DATA

# Scripts, which need transformers.
collect_ignore = ["check_way_back.py", "make_cases.py", "make_published.py", "theirs.py"]


@pytest.fixture(scope="session")
def expected():
    """What transformers computes from the tiny checkpoints."""
    return dict(np.load(DATA / "tiny.npz"))


@pytest.fixture
def edited(tmp_path):
    """Copies a tiny checkpoint, with its weights passed through `change` and options set."""

    def make(name, change=dict, **options):
        name = name if (DATA / name).exists() else f"cases/{name}"
        config = json.loads((DATA / name / "config.json").read_text()) | options
        (tmp_path / "config.json").write_text(json.dumps(config))
        arrays = change(load_file(DATA / name / "model.safetensors"))
        save_file(arrays, tmp_path / "model.safetensors")
        return tmp_path

    return make
