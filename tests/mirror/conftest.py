import pytest


@pytest.fixture(autouse=True)
def fresh_workers(monkeypatch):
    """The programs' `Vector` passes `context="spawn"`, unless a test says otherwise."""
    monkeypatch.setenv("KIT_CONTEXT", "spawn")


@pytest.fixture(params=["spawn", "default"])
def either_way(request, fresh_workers, monkeypatch):
    """For what must hold however workers start."""
    if request.param == "default":
        monkeypatch.delenv("KIT_CONTEXT")
