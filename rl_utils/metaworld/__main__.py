"""Record demonstrations from a scripted expert of Meta-World.

python -m rl_utils.metaworld metaworld/drawer-open-v3 drawer.demos
"""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import tyro

from rl_utils import datasets
from rl_utils._display.terminal import short_errors
from rl_utils.errors import UserError, notice
from rl_utils.metaworld import MetaWorld
from rl_utils.observations import flatten

_SEED_STREAM = 5  # With the seed, this number names a random stream that no run or evaluation draws from.


def _record(env_id: str, path: Path, /, episodes: int = 10, seed: int = 0) -> None:
    """Save episodes in which the task's scripted expert succeeds.

    Args:
        env_id: such as metaworld/drawer-open-v3, or metaworld/drawer-open-cameras-v3
        path: the file to write, by custom with the suffix .demos
        episodes: how many to save
        seed: the seed of the objects' positions
    """
    if episodes < 1 or seed < 0:
        raise UserError("--episodes must be 1 or more, and --seed 0 or more")
    rng, saved, failed = np.random.default_rng([seed, _SEED_STREAM]), 0, 0
    with datasets.Writer(path, datasets.Origin(env_id=env_id)) as writer, closing(MetaWorld(env_id)) as env:
        while saved < episodes:
            observation, _ = env.reset(seed=int(rng.integers(2**31)))
            observations, actions = [observation], []
            terminated = truncated = False
            while not (terminated or truncated):
                actions.append(env.expert_action())
                observation, _, terminated, truncated, _ = env.step(actions[-1])
                observations.append(observation)
            saved, failed = saved + terminated, failed + truncated
            if failed > 10 * episodes:
                raise UserError(f"the expert of {env_id} failed {failed} times, and succeeded {saved} times")
            if terminated:
                parts = {key: np.stack([flatten(each)[key] for each in observations]) for key in flatten(observation)}
                is_last = np.arange(len(actions)) == len(actions) - 1  # Only that step has a reward.
                before = {key: rows[:-1] for key, rows in parts.items()}
                after = {key: rows[1:] for key, rows in parts.items()}
                writer.add(before, actions, is_last.astype(np.float32), after, is_last)
    left_out = f", and left out {failed} in which the expert failed" if failed else ""
    notice(f"recorded {saved} successful episodes of {len(datasets.read(path)):,} steps in {path}{left_out}")


def _main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        tyro.cli(_record, args=argv)


if __name__ == "__main__":
    _main()
