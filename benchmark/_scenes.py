"""Rendering dm_control and Meta-World once, so that every contestant is given the same fresh images."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np
from tqdm import trange

from benchmark._recording import RECORDINGS
from rl_utils._files.atomic import replace_atomically
from rl_utils.metaworld import MetaWorld

SIZE = 84
_ACTION_REPEAT = 2  # as in DrQ-v2


def render(task: str, count: int, depth: bool = False) -> np.ndarray:
    """`count` images of a random policy on a task such as "walker-walk". They are kept in `RECORDINGS`.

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
    images = []
    env.reset()
    for _ in trange(count, desc=f"rendering {task}", leave=False, disable=None):
        image = env.physics.render(SIZE, SIZE, camera, depth=depth)
        images.append(image.reshape(SIZE, SIZE, -1).copy())
        action = rng.uniform(bounds.minimum, bounds.maximum)
        for _ in range(_ACTION_REPEAT):
            if env.step(action).last():
                env.reset()
                break
    return np.stack(images)


def robot_steps(policy: str, count: int) -> dict[str, np.ndarray]:
    """`count` observations of Meta-World's drawer-open with two cameras, under the "expert" or a "random" policy."""
    path = RECORDINGS / f"drawer-open-{policy}.npz"
    if not path.exists() or len(np.load(path)["hand"]) < count:
        with closing(MetaWorld("metaworld/drawer-open-cameras-v3")) as env:
            env.action_space.seed(1)
            observations = [env.reset(seed=1)[0]]
            for _ in trange(count - 1, desc=f"rendering the {policy} policy", leave=False, disable=None):
                action = env.expert_action() if policy == "expert" else env.action_space.sample()
                observation, _, terminated, truncated, _ = env.step(action)
                observations.append(env.reset()[0] if terminated or truncated else observation)
        RECORDINGS.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as file:
            np.savez(file, **{key: np.stack([each[key] for each in observations]) for key in observations[0]})  # type: ignore[arg-type]
    return {key: rows[:count] for key, rows in np.load(path).items()}
