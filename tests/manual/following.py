"""Following a page as a reader would, in a fresh copy of the files, and judging what it prints."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

from helpers import c_compiler, javascript_packages, node, run
from manual.pages import DOCS, ROOT, blocks, own_images

_NUMBER = re.compile(r"-?\d(?:,\d{3}\b|\d)*(?:\.\d*)?(?:e[-+]?\d+)?")
TOLERANCE = 0.05
"""Processors and versions of JAX round differently, and training magnifies that."""


def follow(page, folder):
    """What each of the page's blocks prints. None may fail or warn."""
    shutil.copytree(DOCS, folder / "docs")
    commands = "".join(block.code for block in blocks(page) if block.language == "sh")
    if re.search(r"^node ", commands, re.MULTILINE):
        node("--version")
    if re.search(r"^cc ", commands, re.MULTILINE):
        c_compiler()
    if "npm install" in commands:
        (folder / "node_modules").symlink_to(javascript_packages())
    as_activated = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
        "MPLBACKEND": "agg",
    }
    outputs = folder / ".outputs.json"
    command = sys.executable, "-m", "manual.typing_in", page, outputs
    done = run(*command, cwd=folder, env=os.environ | as_activated)
    assert not re.search(r"\w+Warning:|mlpfit: warning", done.stderr), done.stderr
    return json.loads(outputs.read_text())


def is_alike(printed, shown):
    """Whether two outputs have the same words, and numbers that are near."""
    words = ["".join(_NUMBER.sub("#", text).split()) for text in (printed, shown)]
    numbers = zip(_NUMBER.findall(printed), _NUMBER.findall(shown), strict=False)
    return words[0] == words[1] and all(_is_near(*pair) for pair in numbers)


def _is_near(printed, shown):
    one, other = (float(text.replace(",", "")) for text in (printed, shown))
    decimals = re.fullmatch(r"-?\d+\.(\d*)", shown)
    rounding = 1.01 * 0.1 ** max(1, len(decimals[1])) if decimals else 0
    return abs(one - other) <= max(rounding, TOLERANCE * max(abs(one), abs(other)))


def check(page, folder):
    for block, printed in zip(blocks(page), follow(page, folder), strict=True):
        assert block.shown is None or is_alike(printed, block.shown), (
            f"{block.code}\nprints\n{printed}\nbut {page.name} shows\n{block.shown}"
        )
    for image in own_images(page):
        assert image.exists()
        assert (folder / image.name).exists()
