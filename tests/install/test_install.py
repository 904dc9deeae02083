"""vecenv as a new user gets it: installed into an empty environment, outside the checkout."""

import json
import subprocess
import sys

import gymnasium
import pytest

import vecenv
from tests.support.pages import ROOT, python_blocks


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("vecenv-*.whl"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_a_fresh_install_runs_the_benchmark_and_the_readme(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "--without-pip", "fresh")
    python = tmp_path / "fresh/bin/python"
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", source(tmp_path)
    )

    home = run(python, "-c", "import vecenv; print(vecenv.__path__[0])").strip()
    assert home.startswith(str(tmp_path))
    assert (tmp_path / home / "py.typed").exists()
    short = ["--num-envs=2", "--rounds=1", "--seconds=0.02", "--peers=sync", "--json"]
    report = json.loads(run(tmp_path / "fresh/bin/vecenv", "bench", *short))
    assert report["results"]["vecenv"]["steps_per_second"] > 0
    (tmp_path / "example.py").write_text(python_blocks(ROOT / "README.md")[0])
    run(python, "example.py")

    missing = subprocess.run(
        [python, "-m", "vecenv", "bench", "ALE/Pong-v5"], capture_output=True, text=True
    )
    assert missing.stderr.count("\n") == 1
    assert 'pip install ".[atari]"' in missing.stderr


def test_importing_every_public_name_loads_no_simulator_and_no_torch():
    code = "from vecenv import *; import sys, vecenv.envs, vecenv.envpool; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", code).split())
    assert "vecenv.vector" in loaded
    heavy = {"torch", "mujoco", "ale_py", "cv2", "vizdoom", "nle", "dm_control", "ray"}
    assert not loaded & heavy


def test_the_public_names_are_gymnasiums_and_these():
    own = {"Collector", "Pool", "make_vec", "tune", "check", "evaluate", "wrappers", "StallWarning"}
    own |= {"state_dict", "load_state_dict"}
    errors = {"VecEnvError", "WorkerCrashed", "StepTimeout", "SlotOwnershipError"}
    assert set(vecenv.__all__) == {*gymnasium.vector.__all__, *own, *errors}
    assert all(getattr(vecenv, name) for name in vecenv.__all__)
