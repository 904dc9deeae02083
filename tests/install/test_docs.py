import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pages import PAGES, python_blocks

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
