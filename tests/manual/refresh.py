"""Runs pages, and stores what they print and plot in them. `make outputs` does this for all."""

import shutil
import sys
import tempfile
from pathlib import Path

from manual.following import follow
from manual.pages import PAGES, blocks, own_images, show_outputs

if __name__ == "__main__":
    pages = {page.name: page for page in PAGES if blocks(page)}
    if unknown := set(sys.argv[1:]) - pages.keys():
        sys.exit(f"No page with code is called {unknown.pop()}.")
    for name in sys.argv[1:] or pages:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            show_outputs(pages[name], follow(pages[name], Path(folder)))
            for image in own_images(pages[name]):
                shutil.copy(Path(folder) / image.name, image)
