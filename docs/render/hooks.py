"""Adds to the site the files that are not in docs/."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from pygments.formatters import HtmlFormatter

REPOSITORY_ROOT = Path(__file__).parents[2]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, text in _generate_files():
        files.append(File.generated(config, path, content=text))
    return files


def _generate_files() -> Iterator[tuple[str, str]]:
    yield "render/pygments.css", HtmlFormatter(style="friendly").get_style_defs(".highlight")
    yield "index.md", _rewrite_links(_read_text(REPOSITORY_ROOT / "README.md"))
    yield "changelog.md", _rewrite_links(_read_text(REPOSITORY_ROOT / "CHANGELOG.md"))
    yield "reference/jaxdrop.md", "::: jaxdrop"
    for path in (REPOSITORY_ROOT / "jaxdrop").glob("[a-z]*"):
        if path.suffix == ".py" or path.is_dir():
            yield f"reference/{path.stem}.md", f"::: jaxdrop.{path.stem}"
    for path in REPOSITORY_ROOT.glob("notebooks/*.ipynb"):
        cells = json.loads(_read_text(path))["cells"]
        text = "\n\n".join(part for cell in cells for part in _render_cell(cell))
        yield f"notebooks/{path.stem}.md", _rewrite_links(text)


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _rewrite_links(text: str) -> str:
    """Rewrites links between the repository's files as links between the site's pages."""
    text = re.sub(r"\]\((\.\./)?docs/", r"](\1", text)
    return text.replace(".ipynb)", ".md)").replace("](CHANGELOG.md", "](changelog.md")


def _render_cell(cell: dict[str, Any]) -> Iterator[str]:
    """Yields a notebook's cell, and the outputs that are stored with it, as Markdown."""
    source = "".join(cell["source"])
    yield f"```python\n{source}\n```" if cell["cell_type"] == "code" else source
    for output in cell.get("outputs", ()):
        data = output.get("data", {})
        if image := "".join(data.get("image/png", "")).strip():
            yield f'<img alt="The plot that the code draws" src="data:image/png;base64,{image}">'
        elif text := "".join(output.get("text") or data.get("text/plain", "")).rstrip():
            yield f"```{{ .text .output }}\n{text}\n```"
