import re
import subprocess
import sys

import pytest

from tests.support.pages import PAGES, python_blocks

# The code on the Ray page needs a cluster, and is run by the tests that have one.
RUNNABLE = [page for page in PAGES if python_blocks(page) and page.name != "ray.md"]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(python_blocks(page)))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
