"""Getting a picture from an env on a machine that may have no display."""

import ctypes.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rl_utils.errors import UserError, import_extra

MUJOCO_ADVICE = (
    "with no display, MuJoCo needs EGL (Debian: apt install libegl1 libgl1-mesa-dri), "
    "or OSMesa (apt install libosmesa6) and MUJOCO_GL=osmesa"
)


def is_headless() -> bool:
    return sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def require_display() -> None:
    if is_headless() and not os.environ.get("SDL_VIDEODRIVER"):
        raise UserError("--watch needs a display and there is none; --capture-video works without one")


def require_encoder() -> Any:
    return import_extra("imageio_ffmpeg", "video", "recording video")


@contextmanager
def _setting(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for the block only.

    Left behind, a MuJoCo backend that does not work would break `import mujoco` in child processes, and SDL's dummy
    driver would pass for a display.
    """
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]


@contextmanager
def mujoco_backend() -> Iterator[None]:
    """Keep MuJoCo from looking for a display that is not there, unless the user chose its backend."""
    if "MUJOCO_GL" in os.environ or not is_headless():
        yield
        return
    backends = [name for name, library in (("egl", "EGL"), ("osmesa", "OSMesa")) if ctypes.util.find_library(library)]
    if not backends:
        raise UserError(MUJOCO_ADVICE)
    with _setting("MUJOCO_GL", backends[0]):
        yield


@contextmanager
def on_gpu_of(device: torch.device) -> Iterator[None]:
    """Have MuJoCo's EGL draw on a run's own GPU, unless the user chose one. Otherwise every run takes the first."""
    number = ""
    if device.type == "cuda" and "MUJOCO_EGL_DEVICE_ID" not in os.environ:
        index = torch.cuda.current_device() if device.index is None else device.index
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # CUDA counts only these, and EGL counts all.
        number = visible.split(",")[index].strip() if visible else str(index)
    with _setting("MUJOCO_EGL_DEVICE_ID", number) if number.isdecimal() else nullcontext():
        yield


def render(env: gym.Env) -> np.ndarray:
    """`env.render()`, for an env whose render_mode is rgb_array."""
    if env.has_wrapper_attr("mujoco_renderer"):
        viewer = env.get_wrapper_attr("mujoco_renderer").viewer
        if viewer is None:
            return _render_with_a_new_viewer(env)
        # Gymnasium draws into whichever OpenGL context is current, and that may be another env's.
        viewer.make_context_current()
    elif is_headless() and "SDL_VIDEODRIVER" not in os.environ:
        with _setting("SDL_VIDEODRIVER", "dummy"):
            return np.ascontiguousarray(env.render())
    return np.ascontiguousarray(env.render())


def _render_with_a_new_viewer(env: gym.Env) -> np.ndarray:
    try:
        with mujoco_backend():
            return np.ascontiguousarray(env.render())
    except Exception as error:
        # Gymnasium's half-made viewer would print a second traceback when it is freed. Free it now, quietly.
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        sys.unraisablehook = hook
        raise


def release(env: gym.Env) -> None:
    """Call this before closing an env that has rendered.

    Gymnasium leaves MuJoCo's buffers to the garbage collector, which frees them in whichever OpenGL context is
    current by then. That would spoil the pictures of another env.
    """
    if env.has_wrapper_attr("mujoco_renderer") and (viewer := env.get_wrapper_attr("mujoco_renderer").viewer):
        viewer.make_context_current()
        viewer.con.free()
