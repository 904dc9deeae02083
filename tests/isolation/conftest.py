import pytest


@pytest.fixture(params=["default", "spawn"])
def either_way(request, monkeypatch):
    """For what must hold however workers start. Other programs here leave that to vecenv."""
    if request.param == "spawn":
        monkeypatch.setenv("KIT_CONTEXT", "spawn")
