import pytest

from tests.support.pages import ROOT, python_blocks


@pytest.fixture
def env_of_the_manual():
    """Runs the manual's lines for a library, and returns the `env` that they build."""

    def build(library):
        names = {}
        (block,) = python_blocks(ROOT / "docs" / "trainers.md", library)
        exec(block, names)
        return names["env"]

    return build
