"""A `record_dir` that fills up or is removed costs recordings, and never the run."""

import functools
import pickle
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import vecenv
from tests.support.compare import assert_same
from tests.support.faults import Probe
from tests.support.fronts import finish, poisoned, probes, script, start
from tests.support.namespaces import isolated
from tests.support.resuming import play, started, vector
from vecenv.storage import recording

ZEROS = np.zeros(4, np.int64)
BALLAST = bytes(30_000)  # Three calls with this make a log's file grow.


def fill_up(envs):
    """For the workers, no file can grow past a log's first size."""
    for worker in envs.workers:
        resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))


def overflow(envs, calls=3):
    for _ in range(calls):
        for env in range(envs.num_envs):
            envs.apply(lambda _, ballast: None, BALLAST, env_id=env)


def put_a_file_in_its_place(envs):
    shutil.rmtree("crashes")
    Path("crashes").touch()


MISHAPS = {
    "full": fill_up,
    "removed": lambda envs: shutil.rmtree("crashes"),
    "gone for good": put_a_file_in_its_place,
}


def complaints(caplog):
    return [record for record in caplog.records if "is full or gone" in record.message]


def steps_in(path):
    return sum(kind in b"aA" for kind, _ in recording.entries_of(recording.read(path)))


@pytest.mark.parametrize("mishap", MISHAPS)
def test_the_run_goes_on_unchanged_with_one_warning(front, mishap, caplog):
    oracle = vecenv.SyncVectorEnv(probes(endless=False))
    with front(probes(endless=False), record_dir="crashes", on_failure="restart") as envs:
        assert_same(envs.reset(seed=0)[0], oracle.reset(seed=0)[0])
        overflow(envs)
        MISHAPS[mishap](envs)
        for step in range(40):
            if step % 10 == 0:
                overflow(envs)
            assert_same(envs.step(ZEROS)[:4], oracle.step(ZEROS)[:4])
        assert len(caplog.records) == 1
        for fault in ("raise", "segfault"):
            envs.reset(seed=0)
            assert envs.step(poisoned(fault))[3][3]
        assert [worker.restarts for worker in envs.workers] == [0, 2]
    (complaint,) = complaints(caplog)
    assert "record_dir" in complaint.message


@pytest.mark.parametrize("fault", ["raise", "segfault"])
@pytest.mark.parametrize("mishap", ["full", "removed"])
def test_an_episode_is_recorded_whole_or_not_at_all(front, mishap, fault):
    with front(probes(), record_dir="crashes") as envs:
        envs.reset(seed=0)
        overflow(envs)
        envs.step(ZEROS)
        MISHAPS[mishap](envs)
        overflow(envs, 5)
        with pytest.raises((ArithmeticError, vecenv.WorkerCrashed)) as caught:
            envs.step(poisoned(fault))
    recordings = [steps_in(path) for path in Path().glob("crashes/*")]
    assert recordings == ([2] if getattr(caught.value, "recording", None) else [])
    assert not (recordings and mishap == "full")


def test_a_disk_that_really_fills_up_and_is_emptied_again():
    code = """
        import contextlib, os, vecenv
        from tests.support.fronts import poisoned, probes

        options = dict(context="fork", on_failure="restart", autoreset_mode="SameStep")
        with vecenv.AsyncVectorEnv(probes(), record_dir="disk", **options) as envs:
            def fail():
                envs.reset(seed=0)
                for fault in ("raise", "segfault"):
                    assert envs.step(poisoned(fault))[3][3]
                print(sum(name.endswith(".vecenv") for name in os.listdir("disk")))

            with contextlib.suppress(OSError), open("disk/ballast", "wb", 0) as ballast:
                while ballast.write(bytes(4096)):
                    pass
            fail()
            os.unlink("disk/ballast")
            fail()
    """
    Path("disk").mkdir()
    small = isolated("mount -t tmpfs -o size=2m tmpfs disk")
    status, out, err = finish(start(script(code), prefix=small))
    before, after = map(int, out.split())
    assert (status, before < 2, after - before) == (0, True, 2)
    assert err.count("record_dir is full or gone ([Errno 28]") == 1


@pytest.mark.parametrize("fault", ["raise", "segfault"])
def test_recording_goes_on_in_a_folder_that_was_removed(front, fault):
    with front(probes(), record_dir="crashes") as envs:
        shutil.rmtree("crashes")
        envs.reset(seed=0)
        envs.step(ZEROS)
        with pytest.raises((ArithmeticError, vecenv.WorkerCrashed)) as caught:
            envs.step(poisoned(fault))
    assert steps_in(caught.value.recording) == 2
    assert [path.absolute() for path in Path("crashes").iterdir()] == [Path(caught.value.recording)]


def test_a_folder_that_cannot_be_made_is_refused_at_the_start(front):
    Path("file").touch()
    with pytest.raises(OSError, match=r"record_dir cannot be written to.*file/crashes"):
        front(probes(), record_dir="file/crashes")


class Uncopyable(Probe):
    def __init__(self):
        super().__init__(endless=True)
        self.action_space.seed(0)
        self.simulator = (frame for frame in ())

    def step(self, action):
        return super().step(action % 100)


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_checkpoint_has_the_episode_all_the_same(mishap):
    make = functools.partial(vector, Uncopyable, 1, checkpoints=True)
    with make(num_workers=1, record_dir="crashes") as envs:
        play(started(envs), 5)
        overflow(envs)
        MISHAPS[mishap](envs)
        overflow(envs, 5)
        play(envs, 5)
        state = pickle.loads(pickle.dumps(envs.state_dict()))
        expected = play(envs, 5)
    with make() as envs:
        envs.load_state_dict(state)
        assert_same(play(envs, 5), expected)
