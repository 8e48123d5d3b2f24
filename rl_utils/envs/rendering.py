"""Getting an image from an env, with or without a display, and without spoiling the images of any other env."""

import ctypes.util
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rl_utils.envs import _egl
from rl_utils.envs.guard import layers
from rl_utils.errors import UserError, import_extra
from rl_utils.observations import as_planes

MUJOCO_ADVICE = (
    "with no display, MuJoCo needs EGL (Debian: apt install libegl1 libgl1-mesa-dri), "
    "or OSMesa (apt install libosmesa6) and MUJOCO_GL=osmesa"
)
# An env's `close` may call these, which end the library for all the envs of the process.
_SHUTDOWNS = (("glfw", "terminate"), ("pygame", "quit"), ("pygame.display", "quit"))

gpu: int | None = None
"""The CUDA device that MuJoCo should draw on. `on_gpu_of` sets it."""


def is_headless() -> bool:
    return sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def require_display() -> None:
    if is_headless() and not os.environ.get("SDL_VIDEODRIVER"):
        raise UserError("--watch needs a display and there is none; --capture-video works without one")


def require_encoder() -> Any:
    return import_extra("imageio_ffmpeg", "video", "recording video")


# ---- Choosing how MuJoCo draws ----


@contextmanager
def on_gpu_of(device: torch.device) -> Iterator[None]:
    """Have MuJoCo's EGL draw on a run's own GPU, if it can. Otherwise every run on a machine takes the first."""
    global gpu
    before = gpu
    if device.type == "cuda":
        # Asking for the current device would start CUDA, after which no worker can be forked.
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        gpu = current if device.index is None else device.index
    try:
        yield
    finally:
        gpu = before


@contextmanager
def mujoco_backend(for_dm_control: bool = False) -> Iterator[None]:
    """Surrounds the start of a renderer. It chooses the backend and the GPU, unless the user has."""
    with ExitStack() as stack:
        if "MUJOCO_GL" not in os.environ and is_headless():  # MuJoCo would look for a display, and fail.
            stack.enter_context(_setting("MUJOCO_GL", _headless_backend()))
        if os.environ.get("MUJOCO_GL") == "egl" and "MUJOCO_EGL_DEVICE_ID" not in os.environ and gpu is not None:
            number = _egl.device_number(gpu, counts_as_cuda=not for_dm_control and _mujoco_knows_cuda())
            if number is not None:
                stack.enter_context(_setting("MUJOCO_EGL_DEVICE_ID", str(number)))
        yield


def _headless_backend() -> str:
    for backend, library in (("egl", "EGL"), ("osmesa", "OSMesa")):
        if ctypes.util.find_library(library):
            return backend
    raise UserError(MUJOCO_ADVICE)


def _mujoco_knows_cuda() -> bool:
    return hasattr(importlib.import_module("mujoco.egl").EGL, "EGL_CUDA_DEVICE_NV")


@contextmanager
def _setting(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for the block only. Left behind, it could break `import mujoco` in a child."""
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]


# ---- Keeping the envs of one process apart ----


def isolate(env: gym.Env) -> None:
    """Make each of Gymnasium's MuJoCo renderers in this env draw and close without regard to any other.

    As they come, they draw into whichever OpenGL context is current, which may be another env's or none. They leave
    their buffers to the garbage collector, which frees them there too. And closing one terminates GLFW for all.
    """
    for renderer in _mujoco_renderers(env):
        if "render" not in vars(renderer):
            vars(renderer).update(render=partial(_draw, renderer), close=partial(_free, renderer))


def _mujoco_renderers(env: gym.Env) -> list[Any]:
    module = sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering")
    if module is None:  # Then no env has such a renderer.
        return []
    return [part for layer in layers(env) for part in vars(layer).values() if isinstance(part, module.MujocoRenderer)]


def _draw(renderer: Any, *arguments: Any, **options: Any) -> Any:
    is_new = renderer.viewer is None
    if not is_new:
        renderer.viewer.make_context_current()
    with _starting_a_viewer() if is_new else nullcontext():
        return type(renderer).render(renderer, *arguments, **options)


@contextmanager
def _starting_a_viewer() -> Iterator[None]:
    try:
        with mujoco_backend():
            yield
    except Exception as error:
        # Gymnasium's half-made viewer would print a second traceback when it is freed. Free it now, quietly.
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        sys.unraisablehook = hook
        raise


def _free(renderer: Any) -> None:
    while renderer._viewers:
        _, viewer = renderer._viewers.popitem()
        if getattr(viewer, "window", True):  # The user may have closed it.
            viewer.make_context_current()
            viewer.con.free()
        viewer.free()
    renderer.viewer = None


def close(env: gym.Env) -> None:
    """`env.close()`, but GLFW and pygame stay up for the other envs. Both shut themselves down at exit."""
    with ExitStack() as stack:
        for name, function in () if env.render_mode == "human" else _SHUTDOWNS:  # A window has to go.
            if module := sys.modules.get(name):
                stack.callback(setattr, module, function, getattr(module, function))
                setattr(module, function, lambda: None)
        env.close()
    # `isolate` made each renderer refer to itself. That would keep the whole simulation of every evaluation's env in
    # memory until a full garbage collection, which a run seldom has.
    for renderer in _mujoco_renderers(env):
        vars(renderer).pop("render", None)
        vars(renderer).pop("close", None)


# ---- Images ----


def render(env: gym.Env) -> np.ndarray:
    """`env.render()` as (height, width, 3) in its own dtype, whether it is RGB, RGBA or gray, and in any layout."""
    isolate(env)
    # With no display, SDL prints an error as it looks for one. Gymnasium's own envs draw the same with its dummy
    # driver, but others, such as highway-env, would draw nothing.
    is_gymnasiums = type(env.unwrapped).__module__.startswith("gymnasium.")
    needs_dummy = is_gymnasiums and is_headless() and "SDL_VIDEODRIVER" not in os.environ
    with _setting("SDL_VIDEODRIVER", "dummy") if needs_dummy else nullcontext():
        frame: Any = env.render()
    image = np.asarray(frame.numpy(force=True) if isinstance(frame, torch.Tensor) else frame)
    planes = as_planes(image.squeeze()) if image.squeeze().ndim in (2, 3) else None
    if planes is None or len(planes) > 4:
        found = f"an array of shape {image.shape}" if image.ndim else repr(frame)
        raise UserError(f"the env's render() must give one RGB, RGBA or gray image, and gave {found}")
    colours = planes[:3] if len(planes) >= 3 else planes[[0, 0, 0]]  # Any further channel is the opacity.
    return np.ascontiguousarray(colours.transpose(1, 2, 0))
