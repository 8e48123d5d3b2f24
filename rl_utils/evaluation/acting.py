"""Calling a script's `act`, which works on tensors, with the arrays that envs give."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rl_utils.hardware import to_device, to_device_together, to_numpy


def networks_of(model: Any) -> tuple[nn.Module, ...]:
    """A model is a network, or a tuple of them."""
    return model if isinstance(model, tuple) else (model,)


def is_recurrent(act: Callable[..., Any]) -> bool:
    return "hidden_state" in inspect.signature(act).parameters


@contextmanager
def evaluation_mode(model: Any) -> Iterator[None]:
    """Turn dropout and noisy layers off for the block."""
    was_training = {layer: layer.training for network in networks_of(model) for layer in network.modules()}
    for network in networks_of(model):
        network.eval()
    try:
        yield
    finally:
        for layer, training in was_training.items():
            layer.training = training


class Actor:
    """`act(model, obs, action_space, args, rng)` for a row of envs. It keeps the hidden state of a recurrent one."""

    def __init__(self, act: Callable[..., Any], model: Any, action_space: gym.Space | None, args: Any) -> None:
        self._act, self._model, self._action_space, self._args = act, model, action_space, args
        self._device = next(networks_of(model)[0].parameters()).device
        self._is_recurrent = is_recurrent(act)
        self._hidden_state: torch.Tensor | None = None

    @torch.no_grad()
    def __call__(self, obs: Any, episode_starts: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        tensors = to_device_together(self._device, **obs) if isinstance(obs, dict) else to_device(obs, self._device)
        arguments = self._model, tensors, self._action_space, self._args, rng
        if not self._is_recurrent:
            return to_numpy(self._act(*arguments))
        if self._hidden_state is not None:
            self._hidden_state[episode_starts] = 0
        actions, self._hidden_state = self._act(*arguments, hidden_state=self._hidden_state)
        return to_numpy(actions)
