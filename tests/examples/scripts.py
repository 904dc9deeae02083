"""Loading the scripts in examples/."""

import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def load(name):
    """Left out of `sys.modules`, so its functions go to workers by value, as a script's do."""
    pytest.importorskip("torch")
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def assert_has_a_curve(path):
    """Both series are in the picture, to the left of and above its legend."""
    from matplotlib.image import imread

    pixels = imread(path)[:, :400, :3]
    assert (pixels[..., 2] - pixels[..., 0] > 0.1).sum() > 10
