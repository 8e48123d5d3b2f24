"""Recording a policy into our own format."""

import tempfile
from collections.abc import Callable
from os import PathLike
from pathlib import Path

import numpy as np
from tqdm import tqdm

from rl_utils.clips import ClipStore
from rl_utils.datasets._dataset import STACK_SHAPE, Origin, Slab
from rl_utils.datasets._detect import read
from rl_utils.datasets._packed import FILE_COMPRESSION, Packed, Stream
from rl_utils.envs import Envs
from rl_utils.errors import UserError, notice, one_line


def check_writable(path: Path) -> None:
    """Fail now, not after the long work. Data is never overwritten."""
    if path.exists():
        raise UserError(f"{path} already exists: choose another name, or delete it")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"cannot write {path}: {one_line(error)}") from error


def record(
    path: str | PathLike[str], envs: Envs, policy: Callable[[np.ndarray], np.ndarray], steps: int, origin: Origin
) -> None:
    """Save `steps` whole transitions of a policy. A file that was made with the same recipe is kept and reused."""
    path = Path(path).expanduser()
    if path.is_file() and origin.recipe and read(path).origin == origin:
        notice(f"{path} was recorded with these settings already, and is reused")
        return
    check_writable(path)
    clips = ClipStore(STACK_SHAPE, np.uint8, FILE_COMPRESSION)
    streams = [Stream(clips) for _ in range(min(envs.num_envs, steps))]
    with tqdm(desc="recording", total=steps, unit=" steps", unit_scale=True, disable=None) as bar:
        for done in range(0, steps, envs.num_envs):
            obs, starts = envs.observations, envs.episode_starts
            actions = policy(obs)
            next_obs, rewards, terminations, truncations, _ = envs.step(actions)
            fields = obs, actions, rewards, next_obs, terminations, truncations, np.ones_like(starts), starts
            for env, stream in enumerate(streams[: steps - done]):
                stream.add(Slab._make(field[env : env + 1] for field in fields))
                bar.update()
    parts = [stream.finish() for stream in streams]
    Packed(path, origin, clips, {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}).save(path)
    scores = [score for score, _ in envs.pop_finished_games()]
    played = f"; its {len(scores)} whole games scored {np.mean(scores):.2f} on average" if scores else ""
    notice(f"recorded {steps:,} transitions in {path}{played}")
