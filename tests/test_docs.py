"""The manual's code runs, and its links lead somewhere."""

import re
import runpy

import pytest
from helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_code_runs_in_order_in_an_empty_folder(page, tmp_path):
    run_python("-c", code_of(page), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_is_current():
    assert runpy.run_path(ROOT / "docs/make_api.py")["page"]() == (ROOT / "docs/api.md").read_text()
