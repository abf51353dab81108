"""The pages of the reference: which names each has, and its Markdown."""

import inspect
from typing import Any

from website.public import public_names
from website.stubs import description

#: By section and title, the modules whose public names a page has. The longest match counts.
PAGES = {
    "Core": {
        "Variables and errors": ["variable", "core"],
        "Modules and parameters": ["params"],
        "Initial values": ["params.init"],
        "Gradients and transforms": ["autodiff", "ops.lifting", "ops.gradients"],
        "Debugging": ["debug", "ops.report"],
    },
    "Ops": {
        "Arithmetic": ["ops.arithmetic", "ops.elementwise", "ops.masking"],
        "Activations": ["ops.activations", "ops.probabilities"],
        "Reductions and norms": ["ops.reductions", "ops.moments", "ops.normalization"],
        "Losses and distances": [
            *("ops.classification", "ops.regression", "ops.example_losses"),
            *("ops.alignment", "ops.distances"),
        ],
        "Creating and shaping": ["ops.creation", "ops.shaping", "ops.joining"],
        "Indexing": ["ops.slicing", "ops.gathering", "ops.scattering", "ops.ragged"],
        "Linear algebra": ["ops.products", "ops.linear", "ops.linalg", "ops.experts"],
        "Sequences and images": [
            *("ops.attention", "ops.sequences", "ops.convolution"),
            *("ops.pooling", "ops.resizing"),
        ],
        "Randomness": ["ops.random", "ops.noising", "augment"],
    },
    "Layers": {
        "Basic layers": ["nn"],
        "Attention": ["nn.attention", "nn.cache", "nn.rotary", "nn.transformer", "nn.experts"],
        "Sequences, trees and graphs": ["nn.recurrent", "nn.cells", "nn.tree", "nn.graph"],
    },
    "Training": {
        "The Trainer": ["train"],
        "Data": ["data"],
        "Metrics": ["metrics"],
        "Callbacks": ["callbacks", "train.callback"],
        "Files and export": ["io", "interop"],
    },
    "Published models": {
        "Loading and adapting": ["models.hub", "models.quantizing", "models.vocabulary"],
        "Generation": ["models.generation"],
        "Model classes": ["models"],
        "Config options": ["models.hub.options", "models.hub.family"],
    },
}


def path_of(title: str) -> str:
    return f"reference/{title.lower().replace(',', '').replace(' ', '-')}.md"


def names_by_page() -> dict[str, dict[str, Any]]:
    """For each page's title, its names in alphabetical order. Every name must find a page."""
    titles = {
        f"lampjax.{module}.": title
        for section in PAGES.values()
        for title, modules in section.items()
        for module in modules
    }
    found: dict[str, dict[str, Any]] = {title: {} for title in titles.values()}
    for name, x in sorted(public_names().items(), key=lambda pair: pair[0].lower()):
        module = "lampjax.core" if name == "lj.TensorLike" else x.__module__
        if not (matches := [start for start in titles if f"{module}.".startswith(start)]):
            raise ValueError(f"{name} is on no page of the reference. Add {module} to PAGES.")
        found[titles[max(matches, key=len)]][name] = x
    return found


def page(title: str, names: dict[str, Any]) -> str:
    """A table with a line about each name, and then each in full."""
    lines = ["---", "search: {boost: 3}", "---"]  # A search for a name should find it here first.
    lines += [f"# {title}", "", "| name | summary |", "|---|---|"]
    for name, x in names.items():
        summary = description(name.rpartition(".")[2], x).split("\n\n")[0].replace("\n", " ")
        lines.append(f"| [`{name}`][{name}] | {summary} |")
    for name, x in names.items():
        lines += ["", f"::: {name}", "    options:", f"      heading: {name}"]
        lines.append(f"      toc_label: {name.removeprefix('lj.')}")
        if not (inspect.isclass(x) or inspect.isroutine(x)):
            lines.append("      show_signature: false")
    return "\n".join(lines)


def index(by_page: dict[str, dict[str, Any]]) -> str:
    """Every name, under its page."""
    lines = []
    for section, titles in PAGES.items():
        lines.append(f"## {section}")
        for title in titles:
            links = " ".join(f"[`{x.removeprefix('lj.')}`][{x}]" for x in by_page[title])
            lines.append(f"**[{title}]({path_of(title)})**: {links}")
    return "\n\n".join(lines)
