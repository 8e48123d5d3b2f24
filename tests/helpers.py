import contextlib
import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from cleanrl_compressed import cql_offline as cql
from cleanrl_compressed import ddpg_continuous as ddpg
from cleanrl_compressed import dqn_atari_compressed as dqn
from cleanrl_compressed import drqv2_continuous_compressed as drqv2
from cleanrl_compressed import il_offline as il
from cleanrl_compressed import ppo_atari_compressed as ppo
from cleanrl_compressed import ppo_compressed as anyppo
from cleanrl_compressed import rainbow_atari_compressed as rainbow
from cleanrl_compressed import rlpd_continuous_compressed as rlpd
from cleanrl_compressed import rnnsac_pomdp as rnnsac
from rl_utils import cli, datasets
from rl_utils.run._monitor import Monitor

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
PONG = "PongNoFrameskip-v4"
PONG_DATA = DATA / "datasets" / "tianshou" / "v2.1.0_wrapped" / "buffer.hdf5.gz"
ARM_DATA = DATA / "formats" / "robot_v1.demos"  # `record_arm` made it
FAMILIES = ["none", "delta", "zstd-3", "gzip1", "igzip0", "lz4-frame/5", "lz4-block/1", "rle", "rle-jit", "rle-old"]
# Every script in the folder, under the first word of its name. A new one gets all the tests that go through these.
SCRIPTS = {
    path.stem.replace("ppo_compressed", "anyppo").split("_")[0]: importlib.import_module(
        f"cleanrl_compressed.{path.stem}"
    )
    for path in sorted((ROOT / "cleanrl_compressed").glob("[!_]*.py"))
}

# Flags for a run of a second or two that still makes updates.
_SMALL = {
    dqn: "--total-timesteps 60 --learning-starts 20 --batch-size 4 --buffer-size 50 --target-network-frequency 16",
    rainbow: "--total-timesteps 60 --learning-starts 20 --batch-size 4 --buffer-size 50 --target-network-frequency 16",
    ppo: "--total-timesteps 48 --num-envs 2 --num-steps 8 --update-epochs 1 --num-minibatches 2 --no-async-envs",
    anyppo: "--total-timesteps 48 --num-envs 2 --num-steps 8 --update-epochs 1 --num-minibatches 2 --env-id Arm-v0 "
    "--norm-obs --norm-reward --hidden-size 8",
    ddpg: "--total-timesteps 120 --learning-starts 30 --batch-size 8 --buffer-size 70 --env-id Pendulum-v1",
    il: f"--total-timesteps 8 --batch-size 4 --env-id {PONG}",
    cql: f"--total-timesteps 8 --batch-size 4 --n-quantiles 5 --target-network-frequency 3 --env-id {PONG}",
    drqv2: "--total-timesteps 60 --learning-starts 20 --batch-size 4 --buffer-size 50 --env-id Dot-v0 --image-size 16 "
    "--strides 2 1 --hidden-size 16 --feature-size 8 --max-shift 2 --noise-steps 50",
    rlpd: "--total-timesteps 60 --learning-starts 20 --batch-size 4 --buffer-size 50 --env-id Arm-v0 --channels 4 4 "
    "--hidden-size 8 --feature-size 4 --critics 3 --gradient-steps 2 --max-shift 1",
    rnnsac: "--total-timesteps 240 --learning-starts 100 --batch-size 4 --buffer-size 150 --sequence-length 6",
}


def scripts_with(name):
    """The names of the scripts that have this flag, class or function."""
    return [key for key, script in SCRIPTS.items() if hasattr(script, name) or name in script.Args.__dataclass_fields__]


def small(script):
    data = ["--dataset", str(ARM_DATA if script is rlpd else PONG_DATA)] if script in (il, cql, rlpd) else []
    return [*_SMALL[script].split(), *data, "--eval-episodes", "0", "--device", "cpu"]


def main(script, *argv):
    """The script's command line, in this process."""
    cli.launch(script.Args, script.train, script.evaluate, [str(word) for word in argv])


def train(script, *argv, run_dir="run"):
    main(script, *small(script), *argv, "--run-dir", run_dir)
    return Path(run_dir)


def refusal(capsys, call, *arguments, **options):
    """The one line with which a command fails."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        call(*arguments, **options)
    assert stop.value.code == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: ")
    return last


def python(*argv, check=True, env=None, **options):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), **(env or {})}
    done = subprocess.run([sys.executable, *map(str, argv)], capture_output=True, text=True, env=env, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def at_step(step, action):
    """Calls `action` once a run has taken `step` steps."""
    advance, due = Monitor.advance, [action]

    def spy(self, now, games):
        advance(self, now, games)
        if now >= step and due:
            due.pop()()

    with mock.patch.object(Monitor, "advance", spy):
        yield


@contextlib.contextmanager
def interrupted_at(step, number=signal.SIGTERM):
    with at_step(step, lambda: signal.raise_signal(number)), pytest.raises(SystemExit) as stop:
        yield
    assert stop.value.code == 128 + number


def weights(folder):
    (path,) = (path for path in Path(folder).glob("*.cleanrl_model") if path.stem != "best")
    saved = torch.load(path, weights_only=True)
    return torch.cat(
        [v.flatten() for state in (saved if isinstance(saved, tuple) else [saved]) for v in state.values()]
    )


def scalars(folder, tag):
    """(step, value) straight from the files, without TensorBoard's own removal of doubled steps."""
    files = sorted(Path(folder).glob("events.out.tfevents.*"))
    events = (event for path in files for event in LegacyEventFileLoader(str(path)).Load())
    return [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == tag]


def spaces(observations, actions):
    return SimpleNamespace(single_observation_space=observations, single_action_space=actions)


def copy_weights(source, target):
    """Between two networks whose parameters come in the same order."""
    for old, new in zip(source, target, strict=True):
        new.data.copy_(old.data)


def assert_same_gradients(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        assert other.grad.abs().max() > 0
        torch.testing.assert_close(mine.grad, other.grad, rtol=1e-3, atol=1e-6)


class Lamp(gym.Env):
    """One half of a 36x36 screen is lit, and pressing that side pays 1. Twelve steps an episode."""

    observation_space = gym.spaces.Box(0, 255, (36, 36), np.uint8)
    action_space = gym.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def _light(self):
        self.side = self.np_random.integers(2)
        self.screen = np.zeros((36, 36), np.uint8)
        self.screen[:, 18 * self.side :][:, :18] = 255
        return self.screen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._light(), {}

    def step(self, action):
        reward, self.steps = float(action == self.side), self.steps + 1
        return self._light(), reward, False, self.steps == 12, {}

    def render(self):
        return np.dstack([self.screen] * 3)


def make_toy_env(env_id, render_mode=None, frame_stack=4, **atari_options):
    return gym.wrappers.FrameStackObservation(Lamp(render_mode), frame_stack)


class Dot(gym.Env):
    """A dot is on the left or on the right, and pushing towards it pays up to 1. Pushes go from 10 to 14."""

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Box(10, 14, (1,), np.float32)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def _move(self):
        self.side = self.np_random.choice([-1, 1])
        return np.array([self.side], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._move(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(action[0] - 12) / 2 * self.side
        return self._move(), reward, False, False, {}

    def render(self):
        screen = np.zeros((32, 32, 3), np.uint8)
        screen[10:22, 11 + 9 * self.side :][:, :10, (self.side + 1) // 2] = 255
        return screen


gym.register("Dot-v0", Dot, max_episode_steps=14)


class Arm(gym.Env):
    """A hand must reach a mark that only the camera shows, on the left or on the right. Pushes go from 10 to 14."""

    observation_space = gym.spaces.Dict(
        pixels=gym.spaces.Dict(front=gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)), joints=gym.spaces.Box(-9, 9, (1,))
    )
    action_space = gym.spaces.Box(10, 14, (1,), np.float32)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def _observe(self):
        return {"pixels": {"front": self.render()}, "joints": np.array([self.hand], np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.hand = self.np_random.choice([-1, 1]), self.np_random.uniform(-0.5, 0.5)
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.hand += (float(action[0]) - 12) / 2
        success = bool(self.hand * self.side > 4)
        return self._observe(), float(success), success, False, {"success": success}

    def render(self):
        screen = np.full((16, 16, 3), 40, np.uint8)
        screen[4:12, 5 + 5 * self.side :][:, :6, 0] = 255
        screen[0, int(8 + self.hand / 2)] = 255
        return screen


gym.register("Arm-v0", Arm, max_episode_steps=8)


def arm_expert(obs):
    return np.where(obs["pixels"]["front"][:, 8, 2, :1] == 255, 10.2, 13.8).astype(np.float32)


def record_arm(path, episodes=6, **options):
    datasets.record_policy(gym.make, "Arm-v0", arm_expert, 10_000, path, episodes=episodes, **options)
    return path


def use_toy_pixels(monkeypatch):
    """Makes the DQN, Rainbow and PPO scripts train on a small pixel env, by replacing `make_env` and nothing else."""
    for script in (dqn, rainbow, ppo):
        monkeypatch.setattr(script, "make_env", make_toy_env)
