"""What pyright, the checker behind most editors, makes of users' code."""

import json
import os
import re
import subprocess
import sys

from tests.test_docs import ROOT, blocks

PLANTED = """
nn.Linear(3)  # wrong
nn.Linear(3, "two")  # wrong
Classifier(widht=128)  # wrong
model(x)  # wrong
model(params, x).rleu()  # wrong
model.hiden  # wrong
(2 * model(params, x) - 1).sum(dim=0)  # wrong
lj.softmax(x, dim=0)  # wrong
lj.jit(loss)(params, x)  # wrong
lj.jit(static_argnums=2)(loss)(params, x, y, y)  # wrong
lj.grad(loss)(params, x, labels=y)  # wrong
lj.vmap(model)(params, x).rleu()  # wrong
(1 - lj.jit(model)(params, x).at[0].set(1.0)).mean(0, where=x > 0).reshape(-1).relu()
lj.value_and_grad(loss)(params, x, y)[0].item()
lj.jit(model).lower(params, x).compile()
"""


def test_the_readme_is_clean_and_each_planted_mistake_is_found(tmp_path):
    program = blocks(ROOT / "README.md")[0] + PLANTED
    (tmp_path / "program.py").write_text(program)
    settings = {"extraPaths": [str(ROOT)], "reportUnusedExpression": False}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    quiet = os.environ | {
        "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"
    }  # It would ask for a newer release.
    report = subprocess.run(command, cwd=tmp_path, env=quiet, capture_output=True, text=True).stdout
    found = {
        x["range"]["start"]["line"]: x["message"] for x in json.loads(report)["generalDiagnostics"]
    }
    wrong = {i for i, line in enumerate(program.splitlines()) if re.search("# wrong$", line)}
    assert found.keys() == wrong, found
