"""The pages of the manual, and their blocks of code."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
SET_UP = ("make ", "pip install ", "npm install ", "source .venv/bin/activate")
"""Shell lines that the tests' own environment stands in for."""

_BLOCK = re.compile(
    r"^(?P<fenced>```(?P<language>\w*)\n(?P<code>.*?)^```\n)"
    r"(?:\n```text\n(?P<shown>.*?)^```\n|(?P<varies><!-- The output varies\. -->\n))?",
    re.DOTALL | re.MULTILINE,
)


class Block(NamedTuple):
    language: str
    code: str
    shown: str | None
    """The output that the page shows below it. None if the page says that it varies."""


def blocks(page):
    """The reference has none to run here, as its examples are tested in the docstrings."""
    if page == DOCS / "reference.md":
        return []
    return [
        Block(found["language"], found["code"], None if found["varies"] else found["shown"] or "")
        for found in _BLOCK.finditer(page.read_text("utf-8"))
    ]


def show_outputs(page, outputs):
    """Rewrite the page with these outputs, one for each of its blocks."""
    outputs = iter(outputs)

    def with_output(found):
        output = "".join(f"{line.rstrip()}\n" for line in next(outputs).splitlines())
        if found["varies"]:
            return found[0]
        return found["fenced"] + (f"\n```text\n{output}```\n" if output else "")

    page.write_text(_BLOCK.sub(with_output, page.read_text("utf-8")), "utf-8")


def own_images(page):
    """Those of the page's images that its own code saves."""
    saved = re.findall(r'savefig\("(.+?)"\)', page.read_text("utf-8"))
    return [DOCS / "images" / name for name in saved]
