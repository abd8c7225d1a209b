"""The site that `make docs` builds. `make test-site` runs this."""

import json
import shutil
import sys

import pytest
from bs4 import BeautifulSoup

from helpers import run
from manual.pages import ROOT
from manual.public import PUBLIC

SITE = ROOT / "build" / "site"


def page(path):
    return BeautifulSoup((SITE / path).read_text("utf-8"), "html.parser")


def test_the_search_finds_every_public_name_and_every_kind_of_page():
    items = json.loads((SITE / "search.json").read_text("utf-8"))["items"]
    places = {item["location"] for item in items}
    assert {f"docs/reference.html#{name}" for name in PUBLIC} <= places
    assert "docs/cli-reference.html#mlpfit-fit" in places
    assert {"notebooks/tour.html", "docs/examples/sac.html"} <= {p.split("#")[0] for p in places}


def test_the_reference_gives_an_options_type_and_default():
    fit = page("docs/reference.html").find(id="mlpfit.Trainer.fit").parent
    rows = [[cell.get_text(strip=True) for cell in row("td")] for row in fit("tr")]
    assert ["batch_size", "int", "The rows in one update.", "256"] in rows


def test_every_link_and_image_of_the_built_site_is_there():
    """The builder looks only at the links of Markdown."""
    for path in SITE.rglob("*.html"):
        if path.name != "404.html":
            for tag in page(path)(["a", "img", "link", "script"]):
                address = (tag.get("href") or tag.get("src") or "").split("#")[0]
                is_outside = tag.name == "a" and address.startswith("https://")
                assert is_outside or (path.parent / address).exists(), (path, address)


@pytest.mark.parametrize("link", ["gone.md", "nets.md#gone", "reference.md#mlpfit.Net.gone"])
def test_a_broken_link_fails_the_build(tmp_path, link):
    for folder in "docs", "notebooks", "src":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    with (tmp_path / "docs" / "tutorial.md").open("a") as tutorial:
        tutorial.write(f"\n[A link]({link})\n")
    done = run(sys.executable, tmp_path / "docs" / "site" / "build.py", status=1)
    assert "does not exist" in done.stdout + done.stderr
