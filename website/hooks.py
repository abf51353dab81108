"""MkDocs calls these functions. They add the pages that are not in docs/, and links to those."""

import re
import sys
from pathlib import Path
from typing import Any

from mkdocs.exceptions import PluginError
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from website import check, notebooks, reference, stubs  # noqa: E402
from website.public import public_names  # noqa: E402

#: mkdocs.yml has mkdocstrings read the stubs from here.
STUBS = ROOT / "build" / "stubs"
_NAMES = public_names()


@event_priority(100)
def on_config(config: Any) -> None:
    if gaps := check.findings():
        raise PluginError("Some docstrings are incomplete:\n" + "\n".join(gaps))
    stubs.write_stubs(STUBS)
    sections = {name: entry[name] for entry in config.nav for name in entry}
    sections["Reference"] += [
        {section: [{title: reference.path_of(title)} for title in titles]}
        for section, titles in reference.PAGES.items()
    ]
    sections["Notebooks"] += [f"notebooks/{file.stem}.md" for file in _notebooks()]


def on_files(files: Files, config: Any) -> Files:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    pages = {
        "index.md": readme.replace("](docs/", "]("),
        "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "]("),
        "LICENSE": (ROOT / "LICENSE").read_text(encoding="utf-8"),
    }
    for title, names in reference.names_by_page().items():
        pages[reference.path_of(title)] = reference.page(title, names)
    for file in _notebooks():
        pages[f"notebooks/{file.stem}.md"] = notebooks.as_markdown(file)
        pages[f"notebooks/{file.name}"] = file.read_text(encoding="utf-8")
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri.startswith("reference/"):
        return markdown
    if page.file.src_uri == "reference.md":
        return f"{markdown}\n{reference.index(reference.names_by_page())}"
    # These lead out of docs/, where the site has the notebooks as pages, and no source files.
    markdown = re.sub(r"\]\(\.\./(notebooks/\w+)\.ipynb\)", r"](\1.md)", markdown)
    markdown = re.sub(r"\[([^]]+)\]\(\.\./lampjax/[^)]+\)", r"\1", markdown)
    # Blocks of code, headings and links stay as they are.
    return re.sub(r"(?ms:^```.*?^```)|(?m:^#.*)|\[[^]\n]*\]\(|`[^`\n]+`", _linked, markdown)


def on_post_build(config: Any) -> None:
    """Fails unless each public name is an anchor in the site as it was written."""
    for title, names in reference.names_by_page().items():
        file = Path(config.site_dir, reference.path_of(title)).with_suffix("") / "index.html"
        html = file.read_text(encoding="utf-8")
        if missing := [name for name in names if f'id="{name}"' not in html]:
            raise PluginError(f"The reference lacks {', '.join(missing)}.")


def _linked(match: re.Match[str]) -> str:
    """Code such as `lj.jit` or `nn.Linear(3, 4)`, as a link to that name in the reference."""
    found = re.fullmatch(r"`((?:lj|nn)\.[\w.]+)(\(.*\))?`", match[0])
    name = found and re.sub(r"^nn\.", "lj.nn.", found[1])
    return f"[{match[0]}][{name}]" if name in _NAMES else match[0]


def _notebooks() -> list[Path]:
    return sorted((ROOT / "notebooks").glob("*.ipynb"))
