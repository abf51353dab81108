"""The package's imports run one way, and `import lampjax` stays light."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import lampjax

#: Each part may import only from those before it.
ORDER = [
    *("core", "display", "kernels", "ops", "variable", "params", "data", "autodiff", "nn"),
    *("augment", "io", "debug", "metrics", "train", "callbacks", "interop", "models"),
    *("__init__", "examples"),
]
PACKAGE = Path(lampjax.__file__).parent


def imports(node):
    """The dotted names that `node` imports at run time."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


def all_imports():
    for path in PACKAGE.rglob("*.py"):
        for name in imports(ast.parse(path.read_text(encoding="utf-8"))):
            yield path.relative_to(PACKAGE), name.split(".")


def test_imports_run_one_way():
    def rank(part):
        return ORDER.index(part if part in ORDER else "__init__")

    ours = [(path, name) for path, name in all_imports() if name[0] == "lampjax"]
    assert len(ours) > 100
    upward = [
        f"{path} imports {'.'.join(name)}"
        for path, name in ours
        if rank([*name, "__init__"][1]) > ORDER.index(Path(path.parts[0]).stem)
    ]
    assert upward == []


def test_only_ops_reach_the_kernels():
    users = {path.parts[0] for path, name in all_imports() if name[:2] == ["lampjax", "kernels"]}
    assert users == {"kernels", "ops"}


def test_no_private_module_of_a_dependency_is_imported():
    """But for two that have no public form. lampjax works without either."""
    private = {
        (path.as_posix(), ".".join(name))
        for path, name in all_imports()
        if name[0] != "lampjax" and any(re.match("_[^_]", part) for part in name)
    }
    assert private == {
        ("kernels/cuda/packed_attention.py", "jax._src.cudnn.fused_attention_stablehlo"),
        ("variable/jax_interop.py", "einops._backends.JaxBackend"),
    }


def test_heavy_dependencies_load_only_when_used():
    heavy = {"flax", "orbax", "safetensors", "tqdm", "matplotlib", "huggingface_hub", "pandas"}
    code = f"import sys, lampjax; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
