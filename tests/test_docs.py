"""Each page's Python examples run in order, as one program, and its links lead somewhere."""

import re

import pytest

from benchmarks import tables
from tests.examples import ROOT, python_examples

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if python_examples(page)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in python_examples(page):
        exec(compile(example, page, "exec"), namespace)
    assert "gf" in namespace


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", (ROOT / page).read_text("utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [t for t in targets if not ((ROOT / page).parent / t).exists()] == []


@pytest.mark.parametrize("page", PAGES)
def test_tables_show_the_stored_results(page):
    text = (ROOT / page).read_text("utf-8")
    assert tables.filled(text) == text, "run python -m benchmarks.tables"
