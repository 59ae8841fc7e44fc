"""Each layer of the package imports only lower layers and its allowed dependencies."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxdrop

ROOT = Path(jaxdrop.__file__).parent
LAYERS = ["_core", "_variants", "_attention", "_accelerate", "_flax", "linen", "nnx"]
LAYERS += ["schedules", "_mc", "mc", "plot", "dl4j", "typing", "__init__"]


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_from_those_before_it():
    violations = []
    for path in ROOT.rglob("*.py"):
        rank = LAYERS.index(path.relative_to(ROOT).parts[0].removesuffix(".py"))
        for name in list_imports(path):
            package, inner, *_ = *name.split("."), None
            if package == "jaxdrop":
                is_allowed = inner in LAYERS[: rank + 1]
            elif package == "flax":
                is_allowed = LAYERS[rank] in ("linen", "nnx")
            else:
                is_allowed = (package, inner) != ("jax", "_src") or path.name == "jax_compat.py"
                is_allowed &= package not in ("dis", "gc", "unittest")
            violations += [] if is_allowed else [f"{path.relative_to(ROOT)} imports {name}"]
    assert not violations


@pytest.mark.parametrize("name", ["linen", "nnx"])
def test_importing_the_modules_without_flax_names_the_extra(name):
    program = f"import sys, jaxdrop; sys.modules['flax'] = None; jaxdrop.{name}"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Install the `flax` extra" in process.stderr.splitlines()[-1]
