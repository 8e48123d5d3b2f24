"""How the ranks of one run keep in step. Rank 0 owns the folder, so the others need no shared file system.

Every rank must make the same calls in the same order, or one waits for ever. With one rank, none sends anything.
"""

import os
import time
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from rl_utils import ranks
from rl_utils.errors import UserError
from rl_utils.flags import RunArgs
from rl_utils.hardware import machine

_RANK_STREAM = 7  # With the seed, this number names a random stream that nothing else draws from.
_SECONDS_BETWEEN_VOTES = 0.5
_PATIENCE = timedelta(minutes=10)  # for a rank that neither answers nor closes its connection
_PATIENCE_FOR_EVALUATIONS = timedelta(days=1)


class Team:
    def __init__(self, args: RunArgs) -> None:
        self.count = ranks.count()
        self.rank = int(os.environ["RANK"]) if self.count > 1 else 0
        self._iterations, self._interval, self._voted_at = 0, 1, time.monotonic()
        if self.count == 1:
            return
        if not args.takes_several_ranks:
            raise UserError(
                f"{args.algorithm} cannot run as {self.count} ranks: start it with python, not torchrun. "
                "Only ppo_compressed.py and ppo_atari_compressed.py can"
            )
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=_PATIENCE)
        self._patient: Any = dist.new_group(backend="gloo", timeout=_PATIENCE_FOR_EVALUATIONS)
        machine.share_of_cores = machine.usable_cores() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def close(self) -> None:
        if self.count > 1:
            dist.destroy_process_group()

    def wait_for_all(self) -> None:
        """A rank that exits straight after sending cannot know that its part of the checkpoint has arrived."""
        if self.count > 1:
            with ranks.explaining_losses():
                dist.barrier(self._patient)

    def own_seed(self, seed: int) -> int:
        """Rank 0 has the run's. The others do not count on from it, or they would repeat the runs with those seeds."""
        return seed if self.leads else int(np.random.SeedSequence([seed, _RANK_STREAM, self.rank]).generate_state(1)[0])

    def own_device(self, device: torch.device) -> torch.device:
        """The ranks on one machine each take one of its GPUs."""
        if self.count == 1 or device.type != "cuda" or device.index is not None:
            return device
        index = int(os.environ.get("LOCAL_RANK", 0))
        if index >= torch.cuda.device_count():
            raise UserError(f"this machine has more ranks than GPUs, of which it has {torch.cuda.device_count()}")
        torch.cuda.set_device(index)
        return torch.device("cuda", index)

    def share(self, value: Any, after_evaluation: bool = False) -> Any:
        """Rank 0's value, for all."""
        box = [value]
        if self.count > 1:
            with ranks.explaining_losses():
                dist.broadcast_object_list(box, 0, self._patient if after_evaluation else None)
        return box[0]

    def share_weights(self, networks: tuple[nn.Module, ...]) -> None:
        """Give all ranks the weights and the buffers of rank 0's networks."""
        if self.count > 1:
            for network in networks:
                network.load_state_dict(self.share({name: x.cpu() for name, x in network.state_dict().items()}))

    def collect(self, value: Any) -> list[Any]:
        """For rank 0, the value of each rank. The others get an empty list."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count if self.leads else []
        with ranks.explaining_losses():
            dist.gather_object(value, values or None, 0)
        return values

    def deal(self, values: list[Any]) -> Any:
        """Each rank's own item of rank 0's list."""
        if self.count == 1:
            return values[0]
        box: list[Any] = [None]
        with ranks.explaining_losses():
            dist.scatter_object_list(box, values if self.leads else None, 0)
        return box[0]

    def vote(self, signal: int | None, wants_to_stop: bool) -> tuple[int | None, bool]:
        """Call this once an iteration. It gives all ranks, in the same iteration, a signal or a stop that any has had.

        A vote at each iteration would make quick envs wait for each other. So each vote also fixes when the next is.
        """
        self._iterations += 1
        if self._iterations < self._interval:
            return None, False
        microseconds = int((time.monotonic() - self._voted_at) * 1e6)
        ballot = torch.tensor([signal or 0, wants_to_stop, microseconds])
        with ranks.explaining_losses():
            dist.all_reduce(ballot, dist.ReduceOp.MAX)
        signal, stops, microseconds = ballot.tolist()
        fitting = int(self._interval * _SECONDS_BETWEEN_VOTES * 1e6 / max(microseconds, 1))
        self._iterations, self._interval, self._voted_at = 0, max(min(fitting, 2 * self._interval), 1), time.monotonic()
        return signal or None, bool(stops)


class Silent:
    """Stands in for the logs and the progress line, on any rank but the first."""

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: nullcontext()
