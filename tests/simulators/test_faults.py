"""Real simulators: their engines and files, their cameras, their GPUs and their tensors."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

import vecenv
from tests.support.compare import assert_same
from tests.support.faults import Probe
from tests.support.fronts import finish, output_of, script, start
from tests.support.leaks import eventually, is_running, shared_files


def doom():
    return gym.make("vizdoom.gymnasium_wrapper:VizdoomBasic-v1")


def engines_of(pid):
    """The ViZDoom engines below a process, and their files."""
    children = psutil.Process(pid).children(recursive=True)
    engines = [child.pid for child in children if child.name() == "vizdoom"]
    files = [path for path in shared_files(engines) if "ViZDoom" in path]
    assert len(files) == 3 * len(engines) > 0
    return engines, files


def is_gone(engines, files):
    return not (any(map(is_running, engines)) or any(map(os.path.exists, files)))


@pytest.mark.parametrize(
    ("front", "victim"), [("vector", "engine"), ("pool", "worker")], indirect=["front"]
)
def test_a_killed_vizdoom_is_restarted_and_its_files_go(front, victim):
    with front([doom], context=None, on_failure="restart", step_timeout=30) as envs:
        envs.reset(seed=0)
        before = envs.step([1])[0]
        worker = envs.workers[0].pid
        old = engines_of(worker)
        pid = old[0][0] if victim == "engine" else worker
        os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: not is_running(pid))
        observations, _, _, truncated, info = envs.step([1])
        assert truncated[0] and info["restarted"][0]
        assert_same(observations, before)
        assert is_gone(*old)
        envs.step([1])
        assert envs.step([1])[0]["screen"].any()
        new = engines_of(envs.workers[0].pid)
    assert is_gone(*new)


def test_a_worker_killed_while_its_engine_starts_leaves_no_file_and_spares_those_of_others():
    foreign = Path(f"/dev/shm/ViZDoomMQCtr{os.getpid()}")
    with vecenv.AsyncVectorEnv([doom]) as envs:
        foreign.touch()
        worker = psutil.Process(envs.workers[0].pid)
        envs.reset_async()
        while not (engines := [each for each in worker.children() if each.name() == "vizdoom"]):
            pass
        assert eventually(engines[0].cmdline)
        files = [path for path in shared_files([worker.pid]) if "ViZDoom" in path]
        worker.kill()
        with pytest.raises(vecenv.WorkerCrashed):
            envs.reset_wait()
            envs.reset()  # If this process was slow, the first was over.
    foreign.unlink()  # Raises if it was taken.
    assert files
    assert is_gone([], files)


@pytest.mark.parametrize("killed", [False, True])
def test_vizdoom_that_was_never_closed_goes_with_the_parent(killed):
    code = """
        import sys, vecenv
        envs = vecenv.make_vec("vizdoom.gymnasium_wrapper:VizdoomBasic-v1", 2)
        envs.reset()
        print("ready", file=sys.stderr, flush=True)
        input()
    """
    parent = start(script(code))
    assert "ready\n" in iter(parent.stderr.readline, "")
    found = engines_of(parent.pid)
    if killed:
        for pid in found[0]:
            os.kill(pid, signal.SIGSTOP)
        parent.kill()
        assert eventually(lambda: is_gone(*found), 3)
    code, _, err = finish(parent, "\n")
    assert killed or (code, err) == (0, "")
    assert is_gone(*found)


def test_nethacks_folder_goes_when_its_worker_is_killed(tmp_path, monkeypatch):
    pytest.importorskip("nle")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)  # A fork inherits the folder that was found.
    with vecenv.AsyncVectorEnv([lambda: gym.make("nle:NetHackScore-v0")]) as envs:
        envs.reset()
        assert list(tmp_path.glob("nle*"))
        os.kill(envs.workers[0].pid, signal.SIGKILL)
        with pytest.raises(vecenv.WorkerCrashed, match="SIGKILL"):
            envs.step([0])
        assert not list(tmp_path.glob("nle*"))


def test_cameras_in_a_slice_give_the_frames_of_envs_run_alone_after_the_parent_has_rendered():
    code = """
        import gc, logging, gymnasium as gym, numpy as np, vecenv
        from tests.support.fronts import FRONTS

        def camera():
            env = gym.make("InvertedPendulum-v5", render_mode="rgb_array", width=224, height=224)
            env.reset(seed=0)
            env.render()  # The first frame aims the camera, so it must be seeded.
            return gym.wrappers.AddRenderObservation(env)

        logging.disable()
        actions = np.random.default_rng(0).uniform(-1, 1, (2, 3, 1))
        alone = []
        for index in range(3):
            with camera() as env:
                first, _ = env.reset(seed=index)
                alone.append([first, *(env.step(row[index])[0] for row in actions)])
        print(len({frame.tobytes() for frames in alone for frame in frames[1:]}))
        for front in FRONTS.values():
            with front([camera] * 3, num_workers=1, on_failure="restart") as envs:
                frames = [envs.reset(seed=0)[0], *(envs.step(row)[0] for row in actions)]
                print(frames[0].shape, np.array_equal(np.stack(frames, 1), alone))
                envs.set_attr("collect", gc.collect)
                assert envs.step([[0.0], ["raises"], [0.0]])[3].tolist() == [False, True, False]
                envs.call("collect")
                print(np.array_equal(envs.reset(seed=0)[0], frames[0]))
    """
    assert output_of(script(code)) == "6\n" + "(3, 224, 224, 3) True\nTrue\n" * 2


def test_tensors_are_accepted_from_envs_that_use_torch_after_the_parent_has():
    pytest.importorskip("torch")
    code = """
        import gymnasium as gym, numpy as np, torch, vecenv

        class Tensors(gym.Env):
            observation_space = gym.spaces.Dict(sum=gym.spaces.Box(0, np.inf, (300,)))
            action_space = gym.spaces.Discrete(5)

            def reset(self, *, seed=None, options=None):
                return self.step(0)[0], {}

            def step(self, action):
                ones = torch.ones(300, 300, requires_grad=True)
                total = (ones @ ones)[0] * int(action)
                return {"sum": total}, total[0], torch.tensor(False), False, {}

        torch.set_num_threads(2)
        Tensors().step(1)
        with vecenv.AsyncVectorEnv([Tensors] * 2, num_workers=1, threads=2) as envs:
            envs.reset()
            observations, rewards, *_ = envs.step(torch.tensor([1, 2]))
        print(type(observations["sum"]).__name__, observations["sum"].mean(1), rewards)
    """
    assert output_of(script(code)) == "ndarray [300. 600.] [300. 600.]\n"


def test_an_image_that_is_none_is_named(front):
    class NoDriver(Probe):
        observation_space = gym.spaces.Dict(camera=gym.spaces.Box(0, 255, (8, 8, 3), np.uint8))

        def reset(self, **_):
            return {"camera": None}, {}

    with front([NoDriver]) as envs, pytest.raises(ValueError, match=r"(?s)camera.* is None.*env 0"):
        envs.reset()


@pytest.mark.parametrize("front", ["pool"], indirect=True)
def test_each_worker_has_its_gpu_before_its_first_import_and_keeps_it_on_restart(
    front, monkeypatch, tmp_path
):
    Path("gpu_at_import.py").write_text(
        "import os\n"
        "from tests.support.faults import Probe\n"
        "class Simulator(Probe):\n"
        "    gpu = os.environ['CUDA_VISIBLE_DEVICES'], os.environ['MUJOCO_EGL_DEVICE_ID']\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    factories = [lambda: __import__("gpu_at_import").Simulator()] * 3
    with pytest.raises(ValueError, match="GPU 3"):
        front(factories, devices=[3])
    options = {"num_workers": 3, "devices": [0, 2], "on_failure": "restart"}
    with front(factories, context=None, **options) as envs:
        envs.reset(seed=0)
        assert envs.step([0, 100, 0])[3][1]
        assert envs.get_attr("gpu") == (("4", "4"), ("7", "7"), ("4", "4"))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,6,7"
