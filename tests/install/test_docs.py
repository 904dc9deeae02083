import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pages import PAGES, ROOT, python_blocks

README = ROOT / "README.md"
# The code on the Ray page needs a cluster, and is run by the tests that have one.
RUNNABLE = [page for page in PAGES if python_blocks(page) and page.name != "ray.md"]


def assert_runs(blocks):
    Path("page.py").write_text("\n".join(blocks))
    # On a busy machine, torch's threads spend far longer waiting for each other than working.
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "page.py"], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_a_pages_code_runs_from_top_to_bottom(page):
    assert_runs(python_blocks(page))


def test_the_nethack_code_runs():
    pytest.importorskip("nle")
    blocks = [block for page in PAGES for block in python_blocks(page, "nle")]
    assert blocks
    assert_runs(blocks)


def anchors(page):
    """The names that GitHub gives its headings."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, start):
    path, _, anchor = link.partition("#")
    target = start.parent / path if path else start
    return target.exists() and (not anchor or anchor in anchors(target))


def links(page):
    return re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in links(README)}
    assert set(PAGES) - linked == {README}


def test_the_pages_that_the_code_names_exist():
    folders = ("vecenv", "examples", "benchmarks", "tests")
    texts = [file.read_text() for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = set(re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", "\n".join(texts)))
    assert named
    assert [link for link in named if not leads_somewhere(link, README)] == []
