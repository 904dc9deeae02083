"""A worker renders on its own GPU, by the simulators' own choosing among those of a mock driver."""

import os
import types

import pytest

from vecenv.engine.placement import with_device

UUIDS = ["GPU-0a11", "GPU-1b22", "GPU-2c33", "GPU-3d44"]


@pytest.fixture(autouse=True)
def nvidia_smi(tmp_path, monkeypatch):
    rows = "".join(f"echo {index}, {uuid}\n" for index, uuid in enumerate(UUIDS))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{rows}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


def driver(cuda_numbers):
    """A device's display is its UUID."""
    return types.SimpleNamespace(
        eglQueryDevicesEXT=lambda: UUIDS,
        eglQueryDeviceAttribEXT=lambda device, _: cuda_numbers.get(device),
        eglGetPlatformDisplayEXT=lambda _, device, __: device,
        eglInitialize=lambda *_: True,
        eglGetError=lambda: 0,
        **dict.fromkeys(["EGL_CUDA_DEVICE_NV", "EGL_PLATFORM_DEVICE_EXT", "EGL_NO_DISPLAY"]),
        EGL_SUCCESS=0,
        EGL_TRUE=True,
    )


@pytest.mark.parametrize("numbering", ["none", "of the machine", "of the visible"])
@pytest.mark.parametrize("listed", ["GPU-3d44,GPU-2c", "3,2"])
@pytest.mark.parametrize(("device", "own"), [(0, "GPU-3d44"), (1, "GPU-2c33")])
def test_mujoco_and_dm_control_choose_the_workers_gpu(monkeypatch, numbering, listed, device, own):
    from dm_control._render.pyopengl import egl_renderer
    from mujoco import egl

    variables = with_device({"CUDA_VISIBLE_DEVICES": listed}, device)
    assert UUIDS[int(variables["CUDA_VISIBLE_DEVICES"])] == own
    assert variables.get("CUDA_DEVICE_ORDER") == ("PCI_BUS_ID" if "GPU" in listed else None)
    numbers = {
        "none": {},
        "of the machine": {uuid: index for index, uuid in enumerate(UUIDS)},
        "of the visible": {own: 0},
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for module in (egl, egl_renderer):
        monkeypatch.setattr(module, "EGL", driver(numbers[numbering]))
    assert egl.create_initialized_egl_device_display() == own
    assert egl_renderer.create_initialized_headless_egl_display() == own


def test_a_uuid_that_has_no_number_is_a_warning_and_no_guess():
    with pytest.warns(RuntimeWarning, match="no number for GPU-ffff"):
        variables = with_device({"CUDA_VISIBLE_DEVICES": "GPU-ffff"}, 0)
    assert variables == {"CUDA_VISIBLE_DEVICES": "GPU-ffff"}
