"""What compression buys on MuJoCo states: DDPG's buffer with each method, beside SB3's float32 buffer.

python -m benchmark.states
"""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from benchmark._common import hardware, table, time_sampling
from cleanrl_compressed.ddpg_continuous import CompressedReplayBuffer, make_env
from rl_utils import cli
from rl_utils.envs import Envs


@dataclass
class _Args:
    """Memory and sampling time of DDPG's buffer, on a random policy, whose short episodes are the worst case."""

    env_ids: tuple[str, ...] = ("Hopper-v5", "Humanoid-v5")
    """the envs"""
    methods: tuple[str, ...] = ("none", "delta", "lz4-block", "zstd-3", "zstd3")
    """the compression names to try"""
    steps: int = 10_000
    """transitions of each env"""


def _measure(env_id: str, args: _Args) -> list[list[str]]:
    with closing(Envs(make_env, env_id, 1, seed=1)) as envs:
        spaces = gym.spaces.Box(-np.inf, np.inf, envs.single_observation_space.shape), envs.single_action_space
        buffers: dict[str, Any] = {"SB3, float32": ReplayBuffer(args.steps, *spaces, "cpu")}
        buffers |= {name: CompressedReplayBuffer(args.steps, *spaces, compression=name) for name in args.methods}
        for _ in range(args.steps):
            obs, actions = envs.observations, envs.action_space.sample()
            next_obs, rewards, terminations, *_ = envs.step(actions)
            for buffer in buffers.values():
                buffer.add(obs, next_obs, actions, rewards, terminations, [{}])
    rows, baseline = [], 2 * buffers["SB3, float32"].observations.nbytes
    for name, micros in time_sampling(buffers, 256).items():
        size = getattr(buffers[name], "observation_nbytes", baseline)
        rows.append([env_id, name, f"{size / args.steps:,.1f}", f"{size / baseline:.1%}", f"{micros:,.0f}"])
    return rows


def _main(args: _Args) -> None:
    rows = [row for env_id in args.env_ids for row in _measure(env_id, args)]
    print(f"{hardware()}\n\n{table(['Env', 'Buffer', 'Observation B', 'Of SB3', 'µs to sample 256'], rows)}")


if __name__ == "__main__":
    _main(cli.parse(_Args))
