"""The site that `make docs` builds. `make test-site` runs this."""

import json
import shutil
import sys

import pytest
from bs4 import BeautifulSoup

from helpers import run
from manual.pages import ROOT

SITE = ROOT / "build" / "site"


def page(path):
    return BeautifulSoup((SITE / path).read_text("utf-8"), "html.parser")


def test_the_search_finds_the_reference_and_every_kind_of_page():
    items = json.loads((SITE / "search.json").read_text("utf-8"))["items"]
    places = {item["location"] for item in items if "target_loss" in item["text"]}
    assert {"docs/reference.html#trainerfit", "docs/training.html#stopping"} <= places
    places = {item["location"].split("#")[0] for item in items}
    assert {"docs/cli-reference.html", "notebooks/tour.html", "docs/examples/sac.html"} <= places


def test_the_reference_shows_an_options_type_and_default():
    fit = page("docs/reference.html").find(id="trainerfit").find_next("table")
    rows = [[cell.get_text(strip=True) for cell in row("td")] for row in fit("tr")]
    assert ["shuffle", "bool", "True", "Take the rows in a new order in each epoch."] in rows


def test_the_stored_reference_is_what_the_docstrings_say():
    stored, fresh = (folder / "docs" / "reference.md" for folder in (ROOT, SITE.parent / "pages"))
    assert stored.read_text("utf-8") == fresh.read_text("utf-8"), "Run `make reference`."


def test_every_link_and_image_of_the_built_site_is_there():
    """The builder looks only at the links of Markdown."""
    for path in SITE.rglob("*.html"):
        if path.name != "404.html":
            for tag in page(path)(["a", "img", "link", "script"]):
                address = (tag.get("href") or tag.get("src") or "").split("#")[0]
                is_outside = tag.name == "a" and address.startswith("https://")
                assert is_outside or (path.parent / address).exists(), (path, address)


@pytest.mark.parametrize(
    ("path", "old", "new", "fault"),
    [
        ("docs/tutorial.md", "(training.md)", "(gone.md)", "page does not exist"),
        ("docs/tutorial.md", "#javascript", "#gone", "anchor does not exist"),
        ("notebooks/rl.ipynb", "docs/rl.md", "docs/gone.md", "page does not exist"),
        ("src/mlpfit/net/init.py", "outputs: Names for the outputs.", "", "outputs of init"),
    ],
)
def test_a_broken_link_or_an_undescribed_option_fails_the_build(tmp_path, path, old, new, fault):
    for folder in "docs", "notebooks", "src":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    (tmp_path / path).write_text((ROOT / path).read_text("utf-8").replace(old, new), "utf-8")
    done = run(sys.executable, tmp_path / "docs" / "site" / "build.py", status=1)
    assert fault in done.stdout + done.stderr
