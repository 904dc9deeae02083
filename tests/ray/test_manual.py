"""The code on the Ray page, and the example."""

import re
import subprocess
import sys

from tests.support.pages import ROOT, python_blocks


def test_the_pages_code_runs(ray, cluster, monkeypatch, capsys):
    monkeypatch.setattr(ray, "init", lambda address: None)  # This process has joined already.
    exec("\n".join(python_blocks(ROOT / "docs" / "ray.md")), {"__name__": "__main__"})
    assert capsys.readouterr().out.splitlines() == [
        "127.0.0.1 range(0, 32)",
        "127.0.0.1 range(32, 64)",
    ]


def test_the_example_plays_episodes_on_two_simulated_nodes(ray):
    command = [sys.executable, ROOT / "examples" / "on_ray.py", "--num-envs=8", "--batches=100"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"(\d+) episodes on 2 node", done.stdout)[1]) >= 4
