"""Short real training runs under each host, on its plain buffer or on ours, for this process or a new one.

Each goes in two halves. `first_half` trains past a wrap-around and saves; `second_half` loads, trains on, and returns
the weights. A host is imported only by the runs that need it.
"""

import pickle
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch


class Camera(gym.Env):
    """A lit spot on a grainy floor, which the actions move. Episodes end both ways."""

    observation_space = gym.spaces.Box(0, 255, (3, 36, 36), np.uint8)
    action_space = gym.spaces.Discrete(2)
    floor = np.random.default_rng(0).integers(90, 99, (3, 36, 36), dtype=np.uint8)

    def _look(self):
        image = self.floor.copy()
        image[:, self.steps : self.steps + 4, self.place : self.place + 4] = 250
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = int(self.np_random.integers(12, 20)), 0
        return self._look(), {}

    def step(self, action):
        self.place, self.steps = self.place + (2 if np.sum(action) > 0 else -2), self.steps + 1
        return self._look(), self.place / 32, abs(self.place - 16) > 7, self.steps == 9, {}


def arm_env():
    """The camera in a Dict, with continuous actions."""
    env = Camera()
    env.action_space = gym.spaces.Box(-1, 1, (2,))
    space = gym.spaces.Dict({"camera": env.observation_space, "joints": gym.spaces.Box(0, 1, (2,))})
    return gym.wrappers.TransformObservation(
        env, lambda obs: {"camera": obs, "joints": np.float32([env.steps / 9, 0])}, space
    )


def flat(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def seed_all():
    torch.manual_seed(0)
    np.random.seed(0)


def tiny_network(outputs):
    layers = torch.nn.Conv2d(3, 2, 6, 6), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(72, outputs)
    return torch.nn.Sequential(*layers)


class SB3:
    def __init__(self, name):
        from stable_baselines3 import DQN, PPO, SAC
        from stable_baselines3.common import buffers

        replay = {"buffer_size": 24, "learning_starts": 8, "batch_size": 4, "train_freq": 4}
        rollout = {"n_steps": 8, "batch_size": 8, "n_epochs": 2}
        cnn = {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}}}
        narrow = {"policy_kwargs": {"net_arch": [8]}}
        self.algorithm, self.policy, self.make_env, self.buffer, self.settings = {
            "dqn": (DQN, "CnnPolicy", Camera, buffers.ReplayBuffer, replay | cnn),
            "sac": (SAC, "MultiInputPolicy", arm_env, buffers.DictReplayBuffer, replay | narrow),
            "ppo": (PPO, "CnnPolicy", Camera, buffers.RolloutBuffer, rollout | cnn),
        }[name]
        self.is_replay = name != "ppo"

    def _envs(self):
        from stable_baselines3.common.vec_env import DummyVecEnv

        return DummyVecEnv([self.make_env] * 2)

    def first_half(self, ours, folder):
        from rl_utils.adapters.sb3 import compressed

        argument = {"replay_buffer_class" if self.is_replay else "rollout_buffer_class": compressed(self.buffer)}
        model = self.algorithm(self.policy, self._envs(), seed=0, **self.settings, **argument if ours else {})
        model.learn(48).save(folder / "model")
        if self.is_replay:
            model.save_replay_buffer(folder / "buffer.pkl")
        return flat(model.policy)

    def second_half(self, ours, folder):
        model = self.algorithm.load(folder / "model", self._envs())
        if self.is_replay:
            model.load_replay_buffer(folder / "buffer.pkl")
        model.learn(16, reset_num_timesteps=False)
        buffer = model.replay_buffer if self.is_replay else model.rollout_buffer
        assert ("CompressedArray" in repr(buffer.observations)) == ours
        return flat(model.policy)


class TorchRL:
    def _parts(self, ours):
        from tensordict.nn import TensorDictModule, TensorDictSequential
        from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
        from torchrl.envs import GymWrapper
        from torchrl.modules import QValueActor
        from torchrl.objectives import DQNLoss

        from rl_utils.adapters.torchrl import CompressedStorage

        seed_all()
        env, network = GymWrapper(Camera(), categorical_action_encoding=True, from_pixels=False), tiny_network(2)
        key = next(iter(env.observation_spec.keys()))
        values = TensorDictModule(
            lambda x: network(x.reshape(-1, 3, 36, 36) / 255).reshape(*x.shape[:-3], 2), [key], ["action_value"]
        )
        actor = QValueActor(TensorDictSequential(values), spec=env.action_spec)
        storage = (CompressedStorage if ours else LazyTensorStorage)(24)
        return (
            env,
            network,
            DQNLoss(actor, action_space="categorical", delay_value=False),
            TensorDictReplayBuffer(storage=storage, batch_size=4),
        )

    def _train(self, env, network, loss, buffer):
        optimizer = torch.optim.SGD(network.parameters(), 0.05)
        env.set_seed(0)
        for _ in range(5):
            buffer.extend(env.rollout(7, break_when_any_done=False))
            optimizer.zero_grad()
            loss(buffer.sample())["loss"].backward()
            optimizer.step()
        return flat(network)

    def first_half(self, ours, folder):
        *_, buffer = parts = self._parts(ours)
        weights = self._train(*parts)
        buffer.dumps(folder / "buffer")
        return weights

    def second_half(self, ours, folder):
        *_, buffer = parts = self._parts(ours)
        buffer.loads(folder / "buffer")
        weights = self._train(*parts)
        assert not ours or buffer.storage.picture_nbytes > 0
        return weights


class Tianshou:
    def _train(self, buffer):
        from tianshou.algorithm import DQN
        from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
        from tianshou.algorithm.optim import AdamOptimizerFactory
        from tianshou.data import Collector
        from tianshou.env import DummyVectorEnv
        from tianshou.utils.torch_utils import policy_within_training_step

        class Network(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = tiny_network(2)

            def forward(self, obs, state=None, info=None):
                return self.layers(torch.as_tensor(obs) / 255), state

        seed_all()
        network, envs = Network(), DummyVectorEnv([Camera] * 2)
        envs.seed(0)
        policy = DiscreteQLearningPolicy(model=network, action_space=Camera.action_space, eps_training=0.5)
        algorithm = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-2), n_step_return_horizon=2)
        collector = Collector(algorithm, envs, buffer, exploration_noise=True, raise_on_nan_in_buffer=True)
        collector.reset(reset_buffer=False)
        with policy_within_training_step(policy):
            for _ in range(5):
                collector.collect(n_step=8)
                algorithm.update(buffer, 4)
        return flat(network)

    def first_half(self, ours, folder):
        from tianshou.data import VectorReplayBuffer

        from rl_utils.adapters.tianshou import CompressedVectorReplayBuffer

        buffer = (CompressedVectorReplayBuffer if ours else VectorReplayBuffer)(24, 2)
        weights = self._train(buffer)
        (folder / "buffer.pkl").write_bytes(pickle.dumps(buffer))
        return weights

    def second_half(self, ours, folder):
        buffer = pickle.loads((folder / "buffer.pkl").read_bytes())
        if not ours:  # Tianshou's own unpickling leaves each env's buffer with a stale copy of its columns.
            buffer.set_batch(buffer._meta)
        assert ("CompressedArray" in repr(buffer)) == ours
        return self._train(buffer)


def camera_columns(steps=60):
    """Observations, actions, rewards, terminals and timeouts of random play."""
    env, rng, rows = Camera(), np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    while len(rows) < steps or not any(rows[-1][3:]):
        action = rng.integers(2)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, np.float32(reward), terminated, truncated and not terminated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return [np.array(column) for column in zip(*rows, strict=True)]


class D3rlpy:
    def _train(self, dataset):
        import d3rlpy

        d3rlpy.seed(0)
        encoder = d3rlpy.models.PixelEncoderFactory(filters=[[2, 6, 6]], feature_size=8)
        config = d3rlpy.algos.DiscreteCQLConfig(
            batch_size=4, encoder_factory=encoder, observation_scaler=d3rlpy.preprocessing.StandardObservationScaler()
        )
        cql = config.create()
        evaluators = {"td": d3rlpy.metrics.TDErrorEvaluator()}
        quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
        ((_, metrics),) = cql.fit(dataset, n_steps=8, n_steps_per_epoch=8, evaluators=evaluators, **quiet)
        return torch.cat((flat(cql.impl.modules.q_funcs), torch.tensor([float(metrics["td"])])))

    def first_half(self, ours, folder):
        from d3rlpy.dataset import MDPDataset

        from rl_utils.adapters.d3rlpy import compressed_dataset

        dataset = (compressed_dataset if ours else MDPDataset)(*camera_columns())
        with (folder / "dataset.h5").open("w+b") as file:
            dataset.dump(file)
        return self._train(dataset)

    def second_half(self, ours, folder):
        from d3rlpy.dataset import InfiniteBuffer, ReplayBuffer

        from rl_utils.adapters.d3rlpy import CompressedDataset

        with (folder / "dataset.h5").open("rb") as file:
            dataset = (CompressedDataset if ours else ReplayBuffer).load(file, InfiniteBuffer())
        assert ("CompressedArray" in repr(dataset.episodes[0].observations)) == ours
        return self._train(dataset)


def make_run(name):
    return (
        SB3(name[4:])
        if name.startswith("sb3-")
        else {"torchrl": TorchRL, "tianshou": Tianshou, "d3rlpy": D3rlpy}[name]()
    )


def compare(half, *names):
    """That half of each run gives the same weights on our buffer as on the host's."""
    for name in names:
        results = []
        for ours in (False, True):
            folder = Path(name, str(ours))
            folder.mkdir(parents=True, exist_ok=True)
            results.append(getattr(make_run(name), half)(ours, folder))
        assert results[0].isfinite().all() and results[0].equal(results[1]), name
        print("same weights:", name)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    compare(*sys.argv[1:])
