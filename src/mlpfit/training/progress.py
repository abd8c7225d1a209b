"""The progress bar of a run, in a terminal or a notebook."""

import html
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_DRAWS = 0.2


class Progress:
    """The progress bar of one run.

    With `wanted=None`, it appears only when a person is watching a run that takes time.
    """

    def __init__(self, wanted: bool | None, timeout: float | None = None) -> None:
        self._started = time.monotonic()
        self._timeout = timeout
        self._is_on = _is_interactive() if wanted is None else wanted
        self._next_draw = self._started + (0 if wanted else _QUIET_SECONDS)
        self._bar: _TerminalBar | _NotebookBar | None = None

    def is_due(self, *, last: bool = False) -> bool:
        """Whether `show` should be called, so that nothing is worked out when it should not."""
        if last and self._bar is not None:
            return True
        return self._is_on and time.monotonic() >= self._next_draw

    def show(self, share: float, where: str, rows: int | None, *, last: bool) -> None:
        now = time.monotonic()
        self._next_draw = now + _SECONDS_BETWEEN_DRAWS
        elapsed = max(now - self._started, 1e-9)
        if self._timeout is not None:
            share = min(1, max(share, elapsed / self._timeout))
        left = min(elapsed * (1 - share) / max(share, 1e-30), timedelta.max.days)
        clock = f"took {elapsed:,.1f} s" if last else f"{timedelta(seconds=round(left))} left"
        speed = "" if rows is None else f"{rows / elapsed:,.0f} rows/s  "
        with suppress(OSError):  # A run outlives its terminal.
            self._bar = self._bar or (_NotebookBar() if _is_notebook() else _TerminalBar())
            self._bar.draw(share, f"{where}  {speed}{clock}")

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()


class _TerminalBar:
    """A bar on standard error, drawn by rich."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        self._display = progress.Progress(
            progress.BarColumn(bar_width=10),
            progress.TextColumn("{task.description}", markup=False, table_column=Column()),
            console=Console(stderr=True),
            auto_refresh=False,
            # Printed lines go above the bar, unless they are bound for a file or a pipe.
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._display.add_task("", total=1)
        self._display.start()

    def draw(self, share: float, text: str) -> None:
        self._display.update(self._task, completed=share, description=text, refresh=True)

    def close(self) -> None:
        self._display.stop()


class _NotebookBar:
    """A bar in a notebook. It is plain HTML, as rich would need ipywidgets to redraw itself."""

    def __init__(self) -> None:
        from IPython.display import display

        self._handle: Any = display({"text/plain": ""}, raw=True, display_id=True)

    def draw(self, share: float, text: str) -> None:
        markup = f'<progress value="{share:.3f}"></progress> <code>{html.escape(text)}</code>'
        self._handle.update({"text/plain": text, "text/html": markup}, raw=True)

    def close(self) -> None:
        """The last drawing stays in the cell's output."""


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _is_interactive() -> bool:
    return _is_notebook() or (sys.stderr is not None and sys.stderr.isatty())
