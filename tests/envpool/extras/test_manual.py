import pytest

from tests.support.pages import ROOT, python_blocks


def test_the_manuals_jax_code_runs():
    pytest.importorskip("jax")
    (block,) = python_blocks(ROOT / "docs" / "training.md", "jax")
    names = {}
    exec(block, names)
    assert names["terminated"].any(axis=0).all()
