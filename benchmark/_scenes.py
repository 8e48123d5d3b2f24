"""Rendering dm_control once, so that every contestant is given the same fresh pictures."""

import os
from pathlib import Path

import numpy as np
from tqdm import trange

from benchmark._recording import RECORDINGS

SIZE = 84
_ACTION_REPEAT = 2  # as in DrQ-v2


def render(task: str, count: int, depth: bool = False) -> np.ndarray:
    """`count` pictures of a random policy on a task such as "walker-walk". They are kept in `RECORDINGS`.

    Colour is uint8 (count, 84, 84, 3), and depth is float32 (count, 84, 84, 1), in metres.
    """
    path = RECORDINGS / f"{task}{'-depth' if depth else ''}.npy"
    if not path.exists() or len(np.load(path, mmap_mode="r")) < count:
        RECORDINGS.mkdir(parents=True, exist_ok=True)
        unfinished = Path(f"{path}.part.npy")
        np.save(unfinished, _play(task, count, depth))
        unfinished.replace(path)
    return np.load(path)[:count]


def _play(task: str, count: int, depth: bool) -> np.ndarray:
    os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads this when it is imported. EGL needs no display.
    from dm_control import suite

    domain, goal = task.split("-")
    env = suite.load(domain, goal, task_kwargs={"random": 1})
    bounds, rng = env.action_spec(), np.random.default_rng(1)
    camera = 2 if domain == "quadruped" else 0
    pictures = []
    env.reset()
    for _ in trange(count, desc=f"rendering {task}", leave=False, disable=None):
        picture = env.physics.render(SIZE, SIZE, camera, depth=depth)
        pictures.append(picture.reshape(SIZE, SIZE, -1).copy())
        action = rng.uniform(bounds.minimum, bounds.maximum)
        for _ in range(_ACTION_REPEAT):
            if env.step(action).last():
                env.reset()
                break
    return np.stack(pictures)
