"""ppo_compressed.py beside SB3's PPO: steps a second on one thread, with the same settings and no evaluations.

python -m benchmark.ppo
"""

import contextlib
import dataclasses
import io
import statistics
import tempfile
import time
from dataclasses import dataclass

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from benchmark._common import hardware, table
from cleanrl_compressed import ppo_compressed as ppo
from rl_utils import cli, flags
from rl_utils._display.terminal import short_errors


@dataclass
class _Args:
    """ppo_compressed.py beside SB3's PPO."""

    steps: flags.PositiveInt = 20_480
    """steps in one turn"""
    rounds: flags.PositiveInt = 9
    """turns for each contestant"""


def _ours(args: ppo.Args) -> None:
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(quiet), contextlib.redirect_stdout(quiet):
        ppo.train(dataclasses.replace(args, run_dir=folder))


def _sb3(args: ppo.Args) -> None:
    envs: VecEnv = make_vec_env(args.env_id, args.num_envs, args.seed)
    if args.norm_obs:
        envs = VecNormalize(envs, gamma=args.gamma)
    model = PPO(
        "MlpPolicy",
        envs,
        learning_rate=args.learning_rate,
        n_steps=args.num_steps,
        batch_size=args.num_envs * args.num_steps // args.num_minibatches,
        n_epochs=args.update_epochs,
        clip_range_vf=args.clip_coef,
        ent_coef=args.ent_coef,
        device="cpu",
    )
    model.learn(args.total_timesteps)
    envs.close()


def _main(flags: _Args) -> None:
    torch.set_num_threads(1)
    rows = []
    for args in (ppo.Args(env_id="CartPole-v1"), ppo.Args(env_id="HalfCheetah-v5", preset="continuous")):
        rollout = args.num_envs * args.num_steps
        args = dataclasses.replace(args, total_timesteps=rollout, eval_episodes=0, device="cpu")
        for train in (_ours, _sb3):  # The first turn imports and allocates.
            train(args)
        args.total_timesteps = max(flags.steps // rollout, 1) * rollout
        seconds: dict[object, list[float]] = {_ours: [], _sb3: []}
        for _ in range(flags.rounds):
            for train in (_ours, _sb3):
                start = time.process_time()
                train(args)
                seconds[train].append(time.process_time() - start)
        ours, theirs = (args.total_timesteps / statistics.median(each) for each in seconds.values())
        # The machine's speed drifts, so each turn is compared with the one beside it.
        ratios = [their_time / our_time for our_time, their_time in zip(*seconds.values(), strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([args.env_id, f"{ours:,.0f}", f"{theirs:,.0f}", ratio])
    print(f"{hardware()}\n\n{table(['Env', 'Steps/s here', 'SB3', 'Median ratio (range)'], rows)}")


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
