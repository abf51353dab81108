"""Every Python block of the README and the manual runs, and every link leads somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def downloads(block):
    return block.startswith("# downloads a model")


def cases():
    for page in filter(blocks, PAGES):
        marks = [pytest.mark.download] * any(map(downloads, blocks(page)))
        marks += [pytest.mark.long] * (page.name in ("finetuning.md", "generation.md"))
        yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [*cases()])
def test_its_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for number, block in enumerate(blocks(page), 1):
        try:
            exec(compile(block, f"{page.name}, block {number}", "exec"), vars(module))
        except ConnectionError as error:
            if not downloads(block):
                raise
            pytest.skip(f"offline: {error}")
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "transformers"):
                raise
            pytest.skip(f"the rest of the page needs {error.name}")


@pytest.mark.long
def test_the_grpo_recipe_compiles_only_in_its_first_round(compilations):
    first, *others = blocks(ROOT / "docs" / "generation.md")
    (recipe,), counts = (block for block in others if "def grpo" in block), []
    end_of_round = "    mean_rewards.append(mean_reward)\n"
    noting = recipe.replace(end_of_round, f"{end_of_round}    note()\n")
    exec(first + noting, {"note": lambda: counts.append(len(compilations))})
    assert counts[0] == counts[-1] > 0


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {
        (page, (page.parent / target).resolve())
        for page in PAGES
        for target in re.findall(r"\]\((?!http)([^)#]+)[^)]*\)", page.read_text(encoding="utf-8"))
    }
    assert [(page.name, target) for page, target in links if not target.exists()] == []
    assert set(PAGES[1:]) <= {target for page, target in links if page == PAGES[0]}
