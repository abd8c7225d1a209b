"""Builds the manual as a site in `build/site`, and fails on a broken link. `make docs` runs it.

The pages are first gathered in `build/pages`, at the paths that they have in the repository, so
that the same links work in both places. Notebooks and programs become Markdown on the way.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from cyclopts.docs.markdown import generate_markdown_docs
from nbconvert import MarkdownExporter
from reference import reference

from mlpfit.cli.commands import app

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build"
PAGES = BUILD / "pages"
LANGUAGES = {".py": "python", ".mjs": "js"}
LINK_TO_CONVERTED = re.compile(r"(\]\([\w./-]+)\.(?:ipynb|py|mjs)\)")


def convert_program(path: Path) -> None:
    code = f"```{LANGUAGES[path.suffix]}\n{path.read_text('utf-8')}```"
    title = path.relative_to(PAGES).as_posix()
    path.with_suffix(".md").write_text(f"# `{title}`\n\n{code}\n", "utf-8")


def convert_notebook(path: Path) -> None:
    page, resources = MarkdownExporter().from_filename(str(path), {"unique_key": path.stem})
    page = page.replace(' border="1" class="dataframe"', "")  # The theme then styles pandas's too.
    path.with_suffix(".md").write_text(page, "utf-8")
    for name, plot in resources["outputs"].items():
        path.with_name(name).write_bytes(plot)


def gather_pages() -> None:
    shutil.rmtree(PAGES, ignore_errors=True)
    for folder in "docs", "notebooks":
        shutil.copytree(ROOT / folder, PAGES / folder, ignore=shutil.ignore_patterns("__*", ".*"))
    shutil.copy(ROOT / "README.md", PAGES)
    for path in [*PAGES.glob("docs/examples/*"), PAGES / "docs/samples/make.py"]:
        if path.suffix in LANGUAGES:
            convert_program(path)
    for path in PAGES.glob("notebooks/*.ipynb"):
        convert_notebook(path)
    (PAGES / "docs/reference.md").write_text(reference(), "utf-8")
    commands = generate_markdown_docs(app, heading_level=2, generate_toc=False)
    with (PAGES / "docs/cli-reference.md").open("a", encoding="utf-8") as page:
        page.write(f"\n{commands}")
    for path in PAGES.rglob("*.md"):
        path.write_text(LINK_TO_CONVERTED.sub(r"\1.md)", path.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    gather_pages()
    settings = shutil.copy(Path(__file__).with_name("zensical.toml"), BUILD)
    command = ["zensical", "build", "--strict", "--clean", "--config-file", str(settings)]
    sys.exit(subprocess.run([sys.executable, "-m", *command]).returncode)
