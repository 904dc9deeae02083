import argparse
import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest

import vecenv
from vecenv.cli import main
from vecenv.cli.arguments import find_target

OWN_ENV = """
import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv
from neighbour import MOON

class Lunar(PendulumEnv):
    def __init__(self, g=MOON):
        super().__init__(g=g)

gym.register("Lunar-v0", entry_point=Lunar)

if __name__ == "__main__":
    raise SystemExit("The file was run as a script.")
"""


def write_env(file):
    Path("project").mkdir()
    Path("project/neighbour.py").write_text("MOON = 1.6")
    Path("project", file).write_text(OWN_ENV)


def run(*arguments):
    command = [sys.executable, "-m", "vecenv", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_version_is_that_of_the_installed_package(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"vecenv {vecenv.__version__}\n"
    assert vecenv.__version__ == importlib.metadata.version("vecenv")


def test_check_takes_a_class_in_a_file_even_if_a_library_has_the_files_name():
    write_env("random.py")
    done = run("check", "project/random.py:Lunar", "--steps=20")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["ok"] * 7


@pytest.mark.parametrize("name", ["Lunar", "Lunar-v0"])
def test_a_file_gives_its_classes_and_the_ids_that_it_registers(name, monkeypatch):
    write_env("my-env.py")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("gymnasium.envs.registration.registry", {})
    try:
        for keywords, gravity in (([], 1.6), (["g=3.7"], 3.7)):
            args = argparse.Namespace(env=f"project/my-env.py:{name}", keywords=keywords)
            assert find_target(args).env_fn().unwrapped.g == gravity
            sys.modules["gymnasium"].envs.registration.registry.clear()
    finally:
        del sys.modules["my_env"], sys.modules["neighbour"]


def test_tune_writes_a_file_as_its_module():
    write_env("lunar.py")
    done = run("tune", "project/lunar.py:Lunar", "--num-envs=1", "--seconds=0.1")
    assert "lambda: lunar.Lunar()" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Maze-v0", "write package:Maze-v0."),
        ("Mazes/Small-v0", "write package:Mazes/Small-v0."),
        ("Hypothesis-Small-v0", "write hypothesis:Hypothesis-Small-v0."),
        ("json:Maze", "Nor has json a class or function called Maze."),
        ("maze.py", "as in maze.py:MyEnv."),
        ("maze.py:Maze", "No such file"),
        ("unfinished.py:Maze", "unfinished.py, line 1"),
    ],
)
def test_an_env_that_is_not_found_gets_one_line_of_advice(name, message, capsys, monkeypatch):
    Path("unfinished.py").write_text("class Maze(")
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert main(["check", name]) == 2
    sys.modules.pop("unfinished", None)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
