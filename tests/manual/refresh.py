"""Runs pages, and stores what they print and plot in them. `make outputs` does this for all."""

import shutil
import sys
import tempfile
from pathlib import Path

from manual.following import follow
from manual.pages import PAGES, blocks, own_images, show_outputs

if __name__ == "__main__":
    for page in filter(blocks, PAGES):
        if page.name in sys.argv[1:] or not sys.argv[1:]:
            print(page.name, flush=True)
            with tempfile.TemporaryDirectory() as folder:
                show_outputs(page, follow(page, Path(folder)))
                for image in own_images(page):
                    shutil.copy(Path(folder) / image.name, image)
