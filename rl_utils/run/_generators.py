"""The random generators that belong to the whole process."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_EVALUATION_STREAM = 6  # With the seed, this number names a random stream that nothing else draws from.


class GlobalGenerators:
    """Python's, NumPy's and torch's. The scripts use only torch's, but a fork may use any."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def seed_for_evaluation(self, seed: int) -> None:
        """An env may draw from these. Its episodes should still be the same in each evaluation, and not training's."""
        self.seed(int(np.random.SeedSequence([seed, _EVALUATION_STREAM]).generate_state(1)[0]))

    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
        if self._device.type != "cpu":
            state[self._device.type] = torch.get_device_module(self._device).get_rng_state(self._device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if self._device.type != "cpu" and self._device.type in state:
            torch.get_device_module(self._device).set_rng_state(state[self._device.type], self._device)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        state = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(state)
