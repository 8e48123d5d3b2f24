"""Writes a small file of each kind that the adapters save: `python tests/make_adapter_samples.py FOLDER [d3rlpy]`."""

import pickle
import sys
from pathlib import Path

import numpy as np

FRAMES = (np.arange(5)[:, None, None, None] * 50 + np.arange(84) // 42 + np.zeros((4, 84, 1))).astype(np.uint8)


def save_d3rlpy(folder):
    from rl_utils.adapters.d3rlpy import compressed_dataset

    columns = np.arange(5)[:, None] % 2, np.ones((5, 1), np.float32), np.arange(5) == 4
    dataset = compressed_dataset(FRAMES[:, :1, :16, :16].copy(), *columns, cache_size=3)
    (folder / "d3rlpy.pkl").write_bytes(pickle.dumps(dataset))


def save_the_others(folder):
    import gymnasium as gym
    import torch
    from stable_baselines3.common.buffers import ReplayBuffer
    from tensordict import TensorDict
    from tianshou.data import Batch
    from torchrl import data

    from rl_utils.adapters import sb3, tianshou, torchrl

    replay = sb3.compressed(ReplayBuffer)(6, gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(2))
    vector = tianshou.CompressedVectorReplayBuffer(6, 1)
    for obs, next_obs in zip(FRAMES[:-1, None], FRAMES[1:, None], strict=True):
        replay.add(obs, next_obs, np.zeros(1), np.ones(1), np.zeros(1), [{}])
        vector.add(Batch(obs=obs, obs_next=next_obs, act=[0], rew=[1], terminated=[False], truncated=[False]))
    buffer = data.ReplayBuffer(storage=torchrl.CompressedStorage(6, ndim=2))
    buffer.extend(
        TensorDict({"pixels": torch.from_numpy(FRAMES[:4]).view(2, 2, 4, 84, 84), "n": torch.ones(2, 2)}, [2, 2])
    )
    for name, value in {"sb3": replay, "tianshou": vector, "torchrl": buffer.storage}.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(value))
    vector.save_hdf5(str(folder / "tianshou.hdf5"), compression="gzip")
    buffer.storage.dumps(folder / "torchrl")
    torch.save(buffer.storage.state_dict(), folder / "torchrl.pt")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    (save_d3rlpy if "d3rlpy" in sys.argv else save_the_others)(Path(sys.argv[1]))
