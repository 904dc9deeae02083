"""An env that keeps state in its process gets one to itself, and no other env does."""

import logging
import os
import re

import pytest

import vecenv
from tests.mirror.programs import on_both, run
from tests.support.faults import Probe

pytestmark = pytest.mark.usefixtures("two_cores")


@pytest.fixture
def two_cores():
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cpus)[:2])
    yield
    os.sched_setaffinity(0, cpus)


@pytest.mark.usefixtures("either_way")
def test_each_env_keeps_the_environment_variable_that_its_factory_set():
    lines = on_both("""
        import os
        from kit import Base, Default

        class Client(Base):
            def port(self):
                return os.environ["SIM_PORT"]

        def make(rank):
            os.environ["SIM_PORT"] = str(rank)
            return Client()

        envs = Default([lambda rank=rank: make(rank) for rank in range(4)])
        print(envs.call("port"))
        envs.close()
    """)
    assert lines == ["('0', '1', '2', '3')"]


@pytest.mark.usefixtures("either_way")
def test_each_env_reads_the_scratch_file_that_it_named_by_its_pid():
    lines = on_both("""
        import os, pathlib
        from kit import Base, Default

        class Mine(Base):
            def reset(self, *, seed=None, options=None):
                self.scratch = pathlib.Path(f"scratch-{os.getpid()}")
                self.scratch.write_text(str(seed))
                return 0, {}

            def step(self, action):
                return int(self.scratch.read_text()), 0.0, False, False, {}

        envs = Default([Mine] * 4)
        envs.reset(seed=10)
        print(envs.step([0] * 4)[0])
        envs.close()
    """)
    assert lines == ["[10 11 12 13]"]


@pytest.mark.usefixtures("either_way")
def test_each_env_has_its_own_list_in_its_class():
    lines = on_both("""
        from kit import Base, Default

        class Mine(Base):
            history = []

            def step(self, action):
                self.history.append(int(action))
                return 0, 0.0, False, False, {}

        envs = Default([Mine] * 4)
        envs.reset()
        envs.step([0, 1, 2, 3]); envs.step([4, 5, 6, 7])
        print(envs.get_attr("history"))
        envs.close()
    """)
    assert lines == ["([0, 4], [1, 5], [2, 6], [3, 7])"]


@pytest.mark.needs("OpenGL")
def test_each_env_draws_with_its_own_opengl_context():
    out, _ = run("""
        import mujoco, numpy as np
        from kit import Base, Default

        SCENE = '''<mujoco><visual><headlight ambient="1 1 1"/></visual><asset>
            <texture name="t" builtin="flat" rgb1="{0}" rgb2="{0}" width="8" height="8"/>
            <material name="m" texture="t"/></asset>
            <worldbody><geom type="box" size="1 1 1" material="m"/></worldbody></mujoco>'''

        class Camera(Base):
            def __init__(self, channel):
                colour = " ".join(map(str, np.eye(3)[channel]))
                self.model = mujoco.MjModel.from_xml_string(SCENE.format(colour))
                self.gl = mujoco.GLContext(16, 16)
                self.gl.make_current()
                self.context = mujoco.MjrContext(self.model, 100)

            def channel(self):
                data, scene = mujoco.MjData(self.model), mujoco.MjvScene(self.model, 10)
                camera, view = mujoco.MjvCamera(), mujoco.MjrRect(0, 0, 16, 16)
                camera.distance, pixels = 4, np.zeros((16, 16, 3), np.uint8)
                mujoco.mj_forward(self.model, data)
                mujoco.mjv_updateScene(self.model, data, mujoco.MjvOption(), None, camera, 7, scene)
                mujoco.mjr_render(view, scene, self.context)
                mujoco.mjr_readPixels(pixels, None, view, self.context)
                return int(pixels[8, 8].argmax())

        with Default([lambda k=k: Camera(k % 3) for k in range(4)]) as envs:
            print(envs.call("channel"))
    """)
    assert out == "(0, 1, 2, 0)\n"


PLAYERS = """
        import pathlib, time, warnings, vecenv
        from kit import Base, Default

        class Player(Base):
            def __init__(self, seat):
                pathlib.Path(f"seat-{seat}").touch()
                while len(list(pathlib.Path().glob("seat-*"))) < 4:
                    time.sleep(0.05)

        players = [lambda seat=seat: Player(seat) for seat in range(4)]
"""


def test_players_that_wait_for_each_other_start():
    out, _ = run(PLAYERS + "        with Default(players) as envs: print(len(envs.workers))")
    assert out == "4\n"


def test_players_that_were_told_to_share_a_worker_are_told_of_num_workers():
    code = """
        warnings.simplefilter("error", vecenv.StallWarning)
        try:
            Default(players, num_workers=1)
        except vecenv.StallWarning as warning:
            print(warning)
    """
    assert re.match("env 0 has waited .* num_workers", run(PLAYERS + code)[0])


class Counting(Probe):
    steps_of_all = 0

    def step(self, action):
        Counting.steps_of_all += 1
        return super().step(0)


def test_one_line_gives_the_reason_and_num_workers_overrules_it(front, caplog):
    with caplog.at_level(logging.WARNING), front([Counting] * 4, num_workers=None) as envs:
        envs.reset(seed=0)
        assert len(envs.workers) == 4
    (line,) = caplog.messages
    assert "Counting.steps_of_all" in line and "num_workers=" in line
    with front([Counting] * 4, num_workers=2) as envs:
        envs.reset(seed=0)
        assert len(envs.workers) == 2 and len(caplog.messages) == 1


def test_what_was_set_before_the_first_reset_outlasts_the_move_to_own_processes():
    class AsksAtReset(Probe):
        def reset(self, **arguments):
            self.pid = os.getpid()
            return super().reset(**arguments)

    with vecenv.AsyncVectorEnv([AsksAtReset] * 4, context="fork") as envs:
        envs.set_attr("name", [5, 6, 7, 8])
        envs.reset(seed=0)
        assert envs.get_attr("name") == (5, 6, 7, 8)
        assert envs.get_attr("pid") == tuple(worker.pid for worker in envs.workers)


def test_more_processes_than_can_be_had_are_refused_by_name():
    with pytest.raises(vecenv.VecEnvError, match=r"process of its own.*num_workers="):
        vecenv.AsyncVectorEnv([Counting] * 70_000, context="fork")


def test_check_gives_the_same_sign():
    assert "Counting.steps_of_all" in vecenv.check(Counting, steps=4).sibling.detail
