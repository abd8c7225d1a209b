"""The manual's page on importing: `make test-libraries`."""

from manual.following import check
from manual.pages import DOCS


def test_it_runs_as_typed_and_prints_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    check(DOCS / "importing.md", tmp_path)
