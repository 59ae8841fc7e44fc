"""Runs the Python blocks of each page in order, and checks that the pages' link targets exist."""

import functools
import re
from pathlib import Path

import pytest

import jaxdrop

pytest.importorskip("flax")

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path
    for path in [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
}
# The number of accelerated third-party models on each page that has any.
MODEL_COUNTS = {"README.md": 1, "frameworks.md": 6}

pytestmark = pytest.mark.lenient


def run_page(name):
    text, namespace = PAGES[name].read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in re.finditer(r"```python\n(.*?)```", text, re.DOTALL):
        # The blank lines make a traceback give the page's own line numbers.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, PAGES[name], "exec"), namespace)


@pytest.mark.parametrize("name", [name for name in PAGES if name not in MODEL_COUNTS])
def test_page_code_blocks_run(name):
    run_page(name)


@pytest.mark.parametrize("name", MODEL_COUNTS)
def test_each_model_on_page_is_fully_accelerated(name, monkeypatch):
    reports = {}

    def accelerate_and_record_report(accelerate, fn):
        accelerated = accelerate(fn)

        def call(*args, **kwargs):
            reports[accelerated] = jaxdrop.acceleration_report(accelerated, *args, **kwargs)
            return accelerated(*args, **kwargs)

        return call

    for module in (jaxdrop, jaxdrop.nnx):
        monkeypatch.setattr(
            module, "accelerate", functools.partial(accelerate_and_record_report, module.accelerate)
        )
    run_page(name)
    assert len(reports) == MODEL_COUNTS[name]
    for report in reports.values():
        assert "attention" in "; ".join(report.replaced.values()) and not report.left


def test_link_targets_exist():
    for page in PAGES.values():
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_api_page_lists_all_public_names():
    text = PAGES["api.md"].read_text(encoding="utf-8")
    modules = [jaxdrop, *(getattr(jaxdrop, name) for name in jaxdrop._SUBMODULES)]
    assert not [name for module in modules for name in module.__all__ if f"`{name}" not in text]
