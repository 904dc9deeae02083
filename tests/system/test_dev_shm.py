"""/dev/shm may be emptied, full or read-only, and Python may have been built without memfd."""

import os

import pytest

import vecenv
from tests.support.faults import Probe
from tests.support.fronts import output_of, script
from tests.support.leaks import is_running
from tests.support.namespaces import own_dev_shm


def test_a_restart_works_after_every_file_was_deleted_and_the_exit_is_silent():
    code = """
        import glob, logging, os, numpy as np, vecenv
        from tests.support.faults import Probe, following

        class Talkative(Probe):
            def step(self, action):
                return *super().step(action)[:4], {"map": np.full(300, action)}

        logging.disable()
        factories = [lambda: Talkative(endless=True)] * 2
        options = {"num_workers": 2, "on_failure": "restart", "max_concurrency": 1}
        envs = vecenv.AsyncVectorEnv(factories, **options)
        envs.reset(seed=0)
        files = glob.glob("/dev/shm/*")
        for path in files:
            os.unlink(path)
        print(bool(files), envs.step([100, 0])[3])
        before = envs.step([0, 0])[0][:, 0].tolist()
        after, *_, info = envs.step([5, 6])
        print(after[:, 0].tolist() == list(map(following, before, (5, 6))), info["map"].sum(1))
        envs.close()
        print(os.listdir("/dev/shm"))
    """
    out = output_of(script(code), prefix=own_dev_shm("size=64m"))
    assert out == "True [ True False]\nTrue [1500 1800]\n[]\n"


def test_a_folder_that_is_full_or_read_only_is_named():
    code = """
        import os, subprocess, vecenv
        from tests.support.faults import Probe

        def build():
            try:
                vecenv.AsyncVectorEnv([Probe], context="fork")
            except vecenv.VecEnvError as error:
                print(error)

        with open("/dev/shm/hog", "wb", 0) as hog:
            hog.write(bytes(1 << 20))
        build()
        os.unlink("/dev/shm/hog")
        print(os.listdir("/dev/shm"))
        subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "tmpfs", "/dev/shm"], check=True)
        build()
    """
    full, left, read_only = output_of(script(code), prefix=own_dev_shm("size=1m")).splitlines()
    assert "/dev/shm cannot be used (No space left on device)" in full
    assert left == "[]"
    assert "/dev/shm cannot be used (Read-only file system)" in read_only


def test_an_error_in_a_workers_own_set_up_is_in_the_report(monkeypatch):
    def refuse(*_):
        raise PermissionError("not allowed here")

    monkeypatch.setattr("vecenv.workers.boot.hold_marker", refuse)
    with pytest.raises(vecenv.WorkerCrashed, match=r"(?s)in start.*not allowed here"):
        vecenv.AsyncVectorEnv([Probe], context="fork")


def test_a_python_without_memfd_create_uses_no_disk_and_loses_no_process(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with vecenv.AsyncVectorEnv([Probe], context="fork") as envs:
        (children,) = envs.call("start_children")
        assert not os.listdir(tmp_path)
        with pytest.raises(vecenv.WorkerCrashed):
            envs.call("suffer", "kill")
        assert not any(map(is_running, children))
