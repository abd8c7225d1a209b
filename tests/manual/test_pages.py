"""Every example runs as typed, on the files that are shipped, and prints what its page shows."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain

import pytest
from markdown_it import MarkdownIt

from helpers import run
from manual.following import check, is_alike
from manual.pages import DOCS, PAGES, ROOT, SET_UP, blocks

FIRST_PAGES = ("README.md", "tutorial.md")
WITH_CODE = [page for page in PAGES if blocks(page)]
# This one needs PyTorch and Keras, so `make test-libraries` runs it.
RUN_HERE = [
    pytest.param(page, id=page.name, marks=() if page.name in FIRST_PAGES else pytest.mark.slow)
    for page in WITH_CODE
    if page.name != "importing.md"
]


@pytest.mark.parametrize("page", RUN_HERE)
def test_a_page_runs_as_typed_and_prints_what_it_shows(page, tmp_path):
    check(page, tmp_path)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("```python\nopen('houses.csv')\n```\n", "FileNotFoundError"),
        ("```sh\nfalse | true\ntrue\n```\n", "CalledProcessError"),
        ("```python\nprint(1)\n```\n", "but page.md shows"),
        ("```sh\necho 1\n```\n\n```text\n2\n```\n", "but page.md shows"),
        (
            "```python\nimport warnings\nwarnings.warn('Mind', FutureWarning)\n```\n",
            "FutureWarning: Mind",
        ),
        ("```pyhton\n1 / 0\n```\n", "KeyError"),
    ],
)
def test_a_faulty_page_is_found(tmp_path, text, fault):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=fault):
        check(tmp_path / "page.md", tmp_path)


def test_outputs_are_alike_only_in_the_same_words_with_near_numbers():
    shown = "rmse  21,500  loss 1.2e-04 [0.5]"
    assert is_alike("rmse 20,900 loss 0.000118 [0.52 ]", shown)
    assert is_alike("[0.1 0.3]", "[0.  0.2]")
    assert not is_alike("[1 2]", "[0 2]")
    assert not is_alike("rmse 23,500 loss 1.2e-04 [0.5]", shown)
    assert not is_alike("rmse 21,500 loss 1.2e-03 [0.5]", shown)
    assert not is_alike("rmse 21,500 loss 1.2e-04 [-0.5]", shown)
    assert not is_alike("rmse 21,500 loss nan [0.5]", shown)
    assert not is_alike("mae 21,500 loss 1.2e-04 [0.5]", shown)
    assert not is_alike("rmse 21,500 loss 1.2e-04 [0.5 0.5]", shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_is_written_so_that_it_would_be_passed_over(page):
    tokens = MarkdownIt().parse(page.read_text("utf-8"))
    found = [t.content for t in tokens if t.type in ("fence", "code_block") and t.info != "pycon"]
    assert found == [text for block in blocks(page) for text in (block.code, block.shown) if text]


def lines_of(page, language):
    code = [block.code for block in blocks(page) if block.language == language]
    return "".join(code).splitlines()


def test_every_make_target_that_a_page_names_is_there():
    phony = re.search(r"^\.PHONY:((?:.*\\\n)*.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    text = "".join(page.read_text("utf-8") for page in PAGES)
    commands = re.findall(r"(?:`|^)make((?: [a-z][a-z-]*)+)(?=`|  #| [A-Z]+=)", text, re.MULTILINE)
    assert {target for command in commands for target in command.split()} == set(
        phony[1].replace("\\", "").split()
    )


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_a_page_imports_only_what_the_demo_installs_or_it_tells_you_to(page):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = chain(project["dependencies"], *project["optional-dependencies"].values())
    there = {re.match(r"[\w-]+", requirement)[0] for requirement in wanted}
    for line in lines_of(page, "sh"):
        if line.startswith(SET_UP):
            there |= set(line.split())
    imports = (re.match(r"(?:import|from) (\w+)", line) for line in lines_of(page, "python"))
    for module in {found[1] for found in imports if found} - sys.stdlib_module_names:
        assert {module.replace("_", "-"), *packages_distributions().get(module, ())} & there, module


def test_the_samples_are_what_their_program_makes(tmp_path):
    run(sys.executable, DOCS / "samples" / "make.py", tmp_path)

    def files(folder):
        made = (path for path in folder.rglob("*") if path.suffix in (".csv", ".json", ".bin"))
        return {path.relative_to(folder): path.read_bytes() for path in made}

    assert len(files(tmp_path)) == 8
    assert files(tmp_path) == files(DOCS / "samples")
