"""Train SB3's counterpart of ddpg_continuous.py with the same flags, and log evaluations as our scripts do.

python -m benchmark.sb3_ddpg --env-id HalfCheetah-v5 --total-timesteps 150000 --run-dir runs/cheetah-sb3
"""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from torch.utils.tensorboard import SummaryWriter

from benchmark import _sb3
from cleanrl_compressed.ddpg_continuous import Args
from rl_utils import cli


def _main(args: Args) -> None:
    model, env = _sb3.ddpg(args), Monitor(gym.make(args.env_id))
    env.reset(seed=args.seed)
    with SummaryWriter(args.run_dir) as writer:
        while model.num_timesteps < args.total_timesteps:
            model.learn(min(args.eval_frequency, args.total_timesteps - model.num_timesteps), reset_num_timesteps=False)
            scores, _ = evaluate_policy(model, env, args.eval_episodes, return_episode_rewards=True)
            writer.add_scalar("eval/mean_return", np.mean(scores), model.num_timesteps)
            print(f"step {model.num_timesteps:,}: {np.mean(scores):.2f} +/- {np.std(scores):.2f}", flush=True)


if __name__ == "__main__":
    _main(cli.parse(Args))
