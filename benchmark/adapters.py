"""Each adapter beside its library's own buffer: peak memory through filling, saving and loading, and sampling time.

python -m benchmark.adapters
"""

import pickle
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from benchmark._common import hardware, in_new_process, peak_growth, table, time_sampling
from benchmark._recording import Recording, record
from rl_utils import cli, flags
from rl_utils._display.terminal import short_errors
from rl_utils.flags.hints import check_values

_BATCH_SIZE = 32
_WARM_UP_STEPS = 40


class _Contestant:
    """One buffer of one library, which is imported only where it is used, since d3rlpy needs its own environment."""

    kinds: tuple[str, ...] = ("plain", "ours")
    buffer: Any

    def __init__(self, kind: str, steps: Recording) -> None:
        self.kind, self.steps = kind, steps

    def fill(self) -> None:
        raise NotImplementedError

    def sample(self, batch_size: int) -> Any:
        return self.buffer.sample(batch_size)

    def save_and_load(self, path: Path) -> None:
        """The old buffer is dropped in between, as when a run is resumed."""
        with path.open("wb") as file:
            pickle.dump(self.buffer, file, pickle.HIGHEST_PROTOCOL)
        del self.buffer
        with path.open("rb") as file:
            self.buffer = pickle.load(file)


class _SB3(_Contestant):
    def fill(self) -> None:
        from stable_baselines3.common.buffers import ReplayBuffer

        from rl_utils.adapters.sb3 import compressed

        buffer_class = compressed(ReplayBuffer) if self.kind == "ours" else ReplayBuffer
        observation_space, action_space = self.steps.spaces
        self.buffer = buffer_class(len(self.steps), observation_space, action_space, "cpu")
        for index in range(len(self.steps)):
            self.buffer.add(*self.steps.step(index))


class _TorchRL(_Contestant):
    kinds = ("plain", "CompressedListStorage", "ours")

    def _empty(self) -> Any:
        from torchrl.data import CompressedListStorage, LazyTensorStorage, ReplayBuffer

        from rl_utils.adapters.torchrl import CompressedStorage

        storages = dict(zip(self.kinds, (LazyTensorStorage, CompressedListStorage, CompressedStorage), strict=True))
        return ReplayBuffer(storage=storages[self.kind](len(self.steps)))

    def fill(self) -> None:
        from tensordict import TensorDict

        self.buffer = self._empty()
        for index in range(len(self.steps)):
            obs, next_obs, action, reward, done = (torch.tensor(part) for part in self.steps.step(index)[:5])
            following = {"pixels": next_obs[0], "reward": reward, "done": done}
            self.buffer.add(TensorDict({"pixels": obs[0], "action": action, "next": following}))

    def save_and_load(self, path: Path) -> None:
        if self.kind == "CompressedListStorage":
            torch.save(self.buffer.state_dict(), path)
            self.buffer = self._empty()
            self.buffer.load_state_dict(torch.load(path, weights_only=False))
        else:
            self.buffer.dumps(path)
            self.buffer = self._empty()
            self.buffer.loads(path)


class _Tianshou(_Contestant):
    kinds = ("plain", "save_only_last_obs", "ours")

    def fill(self) -> None:
        from tianshou.data import Batch, ReplayBuffer

        from rl_utils.adapters.tianshou import CompressedReplayBuffer

        if self.kind == "save_only_last_obs":
            self.buffer = ReplayBuffer(len(self.steps), stack_num=4, ignore_obs_next=True, save_only_last_obs=True)
        else:
            self.buffer = (CompressedReplayBuffer if self.kind == "ours" else ReplayBuffer)(len(self.steps))
        for index in range(len(self.steps)):
            obs, next_obs, action, reward, done, info = (part[0] for part in self.steps.step(index))
            ends = {"terminated": done, "truncated": False}
            self.buffer.add(Batch(obs=obs, obs_next=next_obs, act=action, rew=reward, info=info, **ends))


class _Observations:
    """The recording's stacks, read on demand, as from an HDF5 file."""

    def __init__(self, steps: Recording) -> None:
        self._steps, self.shape, self.dtype = steps, (len(steps), 4, 84, 84), np.dtype(np.uint8)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._steps.frames[self._steps.stacks[rows, 0, 0]]


class _D3rlpy(_Contestant):
    def fill(self) -> None:
        from d3rlpy.dataset import MDPDataset

        from rl_utils.adapters.d3rlpy import compressed_dataset

        observations, terminals = _Observations(self.steps), self.steps.dones[:, 0].copy()
        terminals[-1] = True  # d3rlpy drops an episode that does not end.
        columns = self.steps.actions, self.steps.rewards, terminals
        if self.kind == "ours":
            self.buffer = compressed_dataset(observations, *columns)
        else:
            self.buffer = MDPDataset(observations[:], *columns)

    def sample(self, batch_size: int) -> Any:
        return self.buffer.sample_transition_batch(batch_size)

    def save_and_load(self, path: Path) -> None:
        from d3rlpy.dataset import InfiniteBuffer, ReplayBuffer

        from rl_utils.adapters.d3rlpy import CompressedDataset

        with path.open("w+b") as file:
            self.buffer.dump(file)
        del self.buffer
        with path.open("rb") as file:
            self.buffer = (CompressedDataset if self.kind == "ours" else ReplayBuffer).load(file, InfiniteBuffer())


_HOSTS = {"SB3": _SB3, "TorchRL": _TorchRL, "Tianshou": _Tianshou, "d3rlpy": _D3rlpy}


@dataclass
class _Args:
    """Each adapter beside its host library's own buffers, on fresh transitions of a random policy."""

    hosts: tuple[Literal["SB3", "TorchRL", "Tianshou", "d3rlpy"], ...] = ("SB3", "TorchRL", "Tianshou")
    """d3rlpy pins an old Gymnasium, so it is run from an environment of its own"""
    env_id: str = "MsPacmanNoFrameskip-v4"
    steps: flags.Length = 20_000


def _peak_bytes(host: str, kind: str, env_id: str, steps: int) -> int:
    """A tiny buffer goes first, so that the libraries' own code is not counted."""
    warnings.simplefilter("ignore")
    for length in (_WARM_UP_STEPS, steps):
        contestant = _HOSTS[host](kind, record(env_id, length))
        with tempfile.TemporaryDirectory() as folder, peak_growth() as peak:
            contestant.fill()
            contestant.save_and_load(Path(folder, "buffer"))
            contestant.sample(_BATCH_SIZE)
    return peak[0]


def _sampling_times(host: str, env_id: str, steps: int) -> dict[str, float]:
    warnings.simplefilter("ignore")
    # Until glibc has freed a large block, it gives each batch's memory back to the system. In training it has, and
    # without this line the page faults would slow every contestant down and hide the differences.
    np.ones(30_000_000, np.uint8)
    contestants = {kind: _HOSTS[host](kind, record(env_id, steps)) for kind in _HOSTS[host].kinds}
    for contestant in contestants.values():
        contestant.fill()
    return time_sampling(contestants, _BATCH_SIZE)


def _main(args: _Args) -> None:
    check_values(args)
    record(args.env_id, args.steps)
    rows = []
    for host in args.hosts:
        times = in_new_process(_sampling_times, host, args.env_id, args.steps)
        for kind, time in times.items():
            peak = in_new_process(_peak_bytes, host, kind, args.env_id, args.steps)
            rows.append([host, kind, f"{peak / 1e6:,.1f}", f"{time:,.0f}", f"{times['plain'] / time:.2f}"])
    print(f"{hardware()}\n\n{table(['Host', 'Buffer', 'Peak MB', 'Sample µs', 'Sampling speed, plain = 1'], rows)}")


if __name__ == "__main__":
    with short_errors():
        _main(cli.parse(_Args))
