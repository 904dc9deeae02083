"""The Python code in the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page, needs=""):
    """A block that only one test environment can run names its need, as in "python nle"."""
    opening = f"python {needs}".strip()
    return re.findall(rf"^```{opening}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
