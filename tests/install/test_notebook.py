"""A real IPython kernel, as behind a notebook."""

import subprocess
import sys

# In a process of its own, because Jupyter's client leaves sockets and event loops open.
DRIVER = '''
import os, time
from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel()

def finish(request):
    reply = client.get_shell_msg(timeout=60)
    while reply["parent_header"]["msg_id"] != request:  # A slow start is asked about twice.
        reply = client.get_shell_msg(timeout=60)
    print(reply["content"].get("ename", reply["content"]["status"]))

try:
    finish(client.execute("""
import pathlib, time, gymnasium as gym, vecenv
class Slow(gym.Wrapper):
    def step(self, action):
        if action:
            pathlib.Path("stepping").touch()
            while not pathlib.Path("go on").exists():
                time.sleep(0.01)
        return self.env.step(action)
envs = vecenv.AsyncVectorEnv([lambda: Slow(gym.make("CartPole-v1"))] * 2)
first, _ = envs.reset(seed=0)
"""))
    request = client.execute("envs.step([0, 1])", stop_on_error=False)
    while not os.path.exists("stepping"):
        time.sleep(0.01)
    manager.interrupt_kernel()
    finish(request)
    open("go on", "w").close()
    finish(client.execute("assert (envs.reset(seed=0)[0] == first).all(); envs.step([0, 0])"))
finally:
    client.stop_channels()
    manager.shutdown_kernel()
'''


def test_an_interrupted_cell_leaves_the_envs_usable(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    done = subprocess.run([sys.executable, "-c", DRIVER], capture_output=True, text=True)
    assert done.stdout.split() == ["ok", "KeyboardInterrupt", "ok"], done.stderr
