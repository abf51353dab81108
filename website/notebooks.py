"""A notebook as a page, with the outputs that it was saved with."""

import json
import re
from pathlib import Path
from typing import Any


def as_markdown(notebook: Path) -> str:
    parts = []
    for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"]:
        source = "".join(cell["source"])
        parts.append(source if cell["cell_type"] == "markdown" else f"```python\n{source}\n```")
        parts += map(_output, cell.get("outputs", []))
    return "\n\n".join([*parts, f"[Download this notebook]({notebook.name})"])


def _output(output: dict[str, Any]) -> str:
    forms = {kind: "".join(lines) for kind, lines in output.get("data", {}).items()}
    if "image/png" in forms:
        return f"![The cell's plot](data:image/png;base64,{forms['image/png'].strip()})"
    if "text/html" in forms:
        return f'<div class="output">{forms["text/html"]}</div>'
    text = forms.get("text/plain") or "".join(output["text"])
    return "```{.text .output}\n" + re.sub(r"\n+$", "", text) + "\n```"
