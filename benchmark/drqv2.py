"""DrQ-v2's buffer beside a ring of raw frames, and its update beside a plain torch version.

python -m benchmark.drqv2
"""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmark import _plain_drqv2
from benchmark._common import hardware, in_new_process, resident, settled_resident, table, time_sampling
from benchmark._scenes import render
from cleanrl_compressed import drqv2_continuous_compressed as drqv2
from rl_utils import cli, flags
from rl_utils._display.terminal import short_errors
from rl_utils.flags.hints import check_values
from rl_utils.hardware import fastest_layout, machine

_EPISODE = 500  # agent steps
_ACTIONS = gym.spaces.Box(-1, 1, (6,))


@dataclass
class _Args:
    """DrQ-v2's buffer and update, on fresh frames from a random policy."""

    tasks: tuple[str, ...] = ("cartpole-swingup", "walker-walk")
    """dm_control tasks; each is sampled with its published n-step"""
    steps: flags.PositiveInt = 20_000
    """frames of each task"""
    methods: tuple[str, ...] = ("residuals", "auto", "tiles", "zstd-3")
    """values of --compression"""
    batch_size: flags.BatchSize = 256
    """transitions in a batch"""
    rounds: flags.Length = 5
    """how many updates of each kind are timed"""


class _RawRing:
    """Each frame once and uncompressed, which is the best that plain arrays can do."""

    def __init__(self, frames: np.ndarray, n_step: int) -> None:
        self._frames, self._n_step, self._rng = frames, n_step, np.random.default_rng(0)

    def sample(self, batch_size: int) -> list[torch.Tensor]:
        stacks = self._rng.integers(len(self._frames) - 3 - self._n_step, size=(batch_size, 1)) + np.arange(3)
        return [torch.from_numpy(self._frames[stacks + lead]) for lead in (0, self._n_step)]


def _filled(frames: np.ndarray, compression: str, n_step: int) -> drqv2.CompressedReplayBuffer:
    space = gym.spaces.Box(0, 255, (3, *frames.shape[1:]), np.uint8)
    rb = drqv2.CompressedReplayBuffer(len(frames), space, _ACTIONS, compression=compression, n_step=n_step, seed=0)
    for step in range(len(frames) - 1):
        first = step - step % _EPISODE
        obs, next_obs = (frames[np.maximum(np.arange(last - 2, last + 1), first)] for last in (step, step + 1))
        rb.add(obs[None], next_obs[None], np.zeros(6), [0], [False], truncations=[(step + 1) % _EPISODE == 0])
    return rb


def _buffer_row(task: str, compression: str, args: _Args) -> list[str]:
    frames = np.moveaxis(render(task, args.steps), -1, 1).copy()
    n_step = drqv2.Args(env_id=f"dm_control/{task}-v0").n_step
    _filled(frames[:200], compression, n_step).sample(args.batch_size)  # This loads the kernels.
    before = settled_resident()
    rb = _filled(frames, compression, n_step)
    size = (resident() - before) / len(rb)
    machine.keep_freed_memory()
    times = time_sampling({"ours": rb, "raw": _RawRing(frames, n_step)}, args.batch_size, rounds=9, batches=3)
    milliseconds = (f"{times[name] / 1000:.1f}" for name in ("ours", "raw"))
    return [task, compression, f"{size / 1000:.2f}", *milliseconds, f"{times['ours'] / times['raw']:.1f}x"]


def _our_update(agent: drqv2.Agent) -> Callable[[Any, float], None]:
    """The script's `gradient_step`."""
    args, target = drqv2.Args(), copy.deepcopy(agent.critic)
    actor_weights = list(agent.actor.parameters())
    actor_optimizer = torch.optim.Adam(actor_weights, args.learning_rate, fused=True)
    critic_weights = [*agent.encoder.parameters(), *agent.critic.parameters()]
    critic_optimizer = torch.optim.Adam(critic_weights, args.learning_rate, fused=True)

    def update(batch: Any, sigma: float) -> None:
        loss, _, features = drqv2.critic_loss(agent, target, batch, torch.tensor(sigma), args)
        agent.zero_grad()
        loss.backward()
        critic_optimizer.step()
        drqv2.actor_loss(agent, features, torch.tensor(sigma), args)[0].backward(inputs=actor_weights)
        actor_optimizer.step()
        for old, new in zip(target.parameters(), agent.critic.parameters(), strict=True):
            old.data.lerp_(new.data, args.tau)

    return update


def _update_rows(args: _Args) -> list[list[str]]:
    frames = np.moveaxis(render(args.tasks[0], min(args.steps, 500)), -1, 1).copy()
    batch = _filled(frames, "none", n_step=3).sample(args.batch_size)
    space = gym.spaces.Box(0, 255, batch.observations.shape[1:], np.uint8)
    agent = drqv2.Agent(SimpleNamespace(single_observation_space=space, single_action_space=_ACTIONS))
    updates = {
        "plain torch": _plain_drqv2.Learner(copy.deepcopy(agent)).update,
        "ours": _our_update(fastest_layout(agent, "cpu")),
    }
    seconds: dict[str, list[float]] = {name: [] for name in updates}
    with machine.tuned(deterministic=True):
        for _ in range(1 + args.rounds):
            for name, update in updates.items():
                began = time.perf_counter()
                update(batch, 0.5)
                seconds[name].append(time.perf_counter() - began)
    medians = {name: np.median(times[1:]) for name, times in seconds.items()}
    return [[name, f"{median:.2f}", f"{medians['plain torch'] / median:.2f}x"] for name, median in medians.items()]


def _main(args: _Args) -> None:
    check_values(args)
    rows = [in_new_process(_buffer_row, task, method, args) for task in args.tasks for method in args.methods]
    header = ["Task", "Compression", "GB for a million", "Sample ms", "Raw ring ms", "Time against the raw ring"]
    print(f"{hardware()}; {args.steps:,} transitions, batches of {args.batch_size}\n\n{table(header, rows)}")
    print(table(["Update", "Seconds", "Speed"], _update_rows(args)))


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
