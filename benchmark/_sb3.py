"""Stable-Baselines3's algorithms, set up with the hyperparameters in one of our scripts' `Args`."""

from typing import Any

import numpy as np
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack


def _atari(args: Any) -> Any:
    return VecFrameStack(make_atari_env(args.env_id, args.num_envs, args.seed), args.frame_stack)


def _same(args: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("learning_rate", "gamma", "seed", "device", *names)}


def dqn(args: Any, envs: Any = None) -> DQN:
    return DQN(
        "CnnPolicy",
        envs or _atari(args),
        train_freq=args.train_frequency,
        target_update_interval=args.target_network_frequency,
        exploration_initial_eps=args.start_e,
        exploration_final_eps=args.end_e,
        **_same(args, "buffer_size", "batch_size", "learning_starts", "max_grad_norm", "exploration_fraction"),
    )


def ppo(args: Any, envs: Any = None) -> PPO:
    return PPO(
        "CnnPolicy",
        envs or _atari(args),
        n_steps=args.num_steps,
        batch_size=args.num_envs * args.num_steps // args.num_minibatches,
        n_epochs=args.update_epochs,
        clip_range=args.clip_coef,
        clip_range_vf=args.clip_coef if args.clip_vloss else None,
        vf_coef=args.vf_coef / 2,  # our value loss is halved, as CleanRL's is
        **_same(args, "gae_lambda", "ent_coef", "max_grad_norm"),
    )


def ddpg(args: Any, envs: Any = None) -> TD3:
    """SB3's DDPG updates the actor every step. Its TD3 with one critic and no target noise is our algorithm."""
    envs = envs or make_vec_env(args.env_id, args.num_envs, args.seed)
    zeros = np.zeros(envs.action_space.shape)
    return TD3(
        "MlpPolicy",
        envs,
        policy_delay=args.policy_frequency,
        target_policy_noise=args.policy_noise,
        action_noise=NormalActionNoise(zeros, zeros + args.exploration_noise),
        policy_kwargs={"net_arch": [256, 256], "n_critics": 1},
        **_same(args, "buffer_size", "batch_size", "learning_starts", "tau"),
    )


def rlpd(args: Any) -> Any:
    """SAC, which is what that script's `--preset sac` is."""
    names = ("learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "seed", "device")
    return SAC("MlpPolicy", args.env_id, **{name: getattr(args, name) for name in names})
