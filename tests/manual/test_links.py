"""Links lead somewhere when the pages are read in the repository. `make docs` checks the site's."""

import re
import tomllib
from functools import cache
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from manual.pages import DOCS, PAGES, ROOT


class Rendered(HTMLParser):
    """A page as a browser gets it, so that a link is found however it was written."""

    def __init__(self, page):
        super().__init__()
        self.links, self.anchors, self._heading = [], set(), None
        self.feed(MarkdownIt().enable("table").render(page.read_text("utf-8")))

    def handle_starttag(self, tag, attributes):
        self.links += [value for name, value in attributes if name in ("href", "src")]
        if re.fullmatch(r"h\d", tag):
            self._heading = ""

    def handle_data(self, text):
        if self._heading is not None:
            self._heading += text

    def handle_endtag(self, tag):
        if re.fullmatch(r"h\d", tag):
            self.anchors.add(re.sub(r"[^-\w ]", "", self._heading.lower()).replace(" ", "-"))
            self._heading = None


def broken_links(page):
    rendered = cache(Rendered)  # The reference has hundreds of links to itself.
    for link in rendered(page).links:
        address = urlsplit(link)
        if address.scheme == "https":
            continue
        target = page.parent / unquote(address.path) if address.path else page
        is_there = not address.scheme and target.exists()
        anchor = unquote(address.fragment)
        if not is_there or (anchor and anchor not in rendered(target).anchors):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


@pytest.mark.parametrize(
    "link",
    [
        "[a](gone.md)",
        "[a](page.md#gone)",
        "[a](#mlpfit.core)",
        '[a](gone.md "title")',
        "[a](<gone page.md>)",
        "[a](gone%20page.md?raw=1)",
        "[a][b]\n\n[b]: gone.md",
        "![a](gone+chart.svg)",
        '<img src="gone.svg">',
        "| a |\n|---|\n| [a](gone.md) |",
        "[a](htps://example.org)",
    ],
)
def test_a_broken_link_is_found_however_it_is_written(tmp_path, link):
    page = tmp_path / "page.md"
    page.write_text(f"# `mlpfit.core`\n\n[sound](page.md#mlpfitcore)\n\n{link}\n")
    assert len(list(broken_links(page))) == 1


def test_the_source_files_that_pages_name_are_there():
    names = "architecture.md", "contributing.md", "cpu-kernel.md"
    page = "".join((DOCS / name).read_text("utf-8") for name in names)
    paths = re.findall(r"`([\w.]+/[\w./]*\.(?:py|js|cc|h|md))`", page)
    assert len(paths) > 20
    roots = ROOT, ROOT / "src" / "mlpfit"
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_readme_and_the_site_both_list_every_page():
    pages = {f"docs/{page.name}" for page in DOCS.glob("*.md")}
    pages |= {f"notebooks/{path.stem}.md" for path in ROOT.glob("notebooks/*.ipynb")}
    assert pages <= {link.replace(".ipynb", ".md") for link in Rendered(ROOT / "README.md").links}
    nav = tomllib.loads((DOCS / "site" / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    assert set(re.findall(r"[\w/-]+\.md", str(nav))) == {"README.md", *pages}
