"""Draws the README's chart from the first table of times in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parent.parent.parent / "docs"
SERIES = {
    "Over the usual": "PyTorch, scikit-learn and Keras",
    "Over the best": "those, tuned Keras and a Flax scan by hand",
}

table = re.search(
    r"^\| Work (.*\|\n)+", (DOCS / "performance.md").read_text("utf-8"), re.MULTILINE
)[0]
heading, _, *rows = ([c.strip(" *") for c in line.split("|")[1:-1]] for line in table.splitlines())

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mlpfit"})
figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
for i, (column, label) in enumerate(SERIES.items()):
    cells = [row[heading.index(column)] for row in rows]
    places = np.arange(len(rows)) + 0.4 * i - 0.2
    ax.bar_label(
        ax.barh(places, [float(c or 0) for c in cells], 0.4, label=label), cells, padding=3
    )
ax.axvline(1, color="gray", linestyle=":")
ax.set_yticks(range(len(rows)), [row[0] for row in rows])
ax.set_xlabel("times as fast, on two CPU cores")
ax.invert_yaxis()
ax.spines[["top", "right"]].set_visible(False)
figure.legend(
    title="mlpfit against the fastest of", loc="outside upper center", ncols=2, frameon=False
)
figure.savefig(DOCS / "images" / "speed.svg", metadata={"Date": None, "Creator": None})
