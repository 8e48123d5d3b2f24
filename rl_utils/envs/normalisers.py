"""The statistics of wrappers such as `NormalizeObservation`, which are as much a part of a model as its weights."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils.envs.guard import layers
from rl_utils.errors import UserError, notice

Statistics = list[dict[str, Any]]  # the mean, var and count of each such wrapper, from the outside in, as plain data


def _normalisers(env: gym.Env) -> list[Any]:
    """Each object with a mean, a var and a count that an observation wrapper holds, or any wrapper as `obs_rms`."""
    return [
        value
        for layer in layers(env)
        for name, value in vars(layer).items()
        if name == "obs_rms" or isinstance(layer, gym.ObservationWrapper)
        if {"mean", "var", "count"} <= getattr(value, "__dict__", {}).keys()
    ]


def statistics_of(env: gym.Env) -> Statistics:
    return [{name: np.array(vars(each)[name]) for name in ("mean", "var", "count")} for each in _normalisers(env)]


def _keep(*_: Any, **__: Any) -> None:
    """Takes the place of the `update` of statistics that are frozen."""


def pooled(of_each_env: Sequence[Statistics]) -> Statistics:
    """Each env keeps its own statistics. These are those of all their observations together."""
    result = []
    for copies in zip(*of_each_env, strict=True):
        counts = [copy["count"] for copy in copies]
        counts = counts if sum(counts) else [1] * len(counts)  # None has seen anything yet.
        mean = np.average([copy["mean"] for copy in copies], axis=0, weights=counts)
        # The law of total variance: the variance within each env, and that of the envs' means.
        squares = [copy["var"] + (copy["mean"] - mean) ** 2 for copy in copies]
        var = np.average(squares, axis=0, weights=counts)
        result.append({"mean": mean.tolist(), "var": var.tolist(), "count": float(sum(c["count"] for c in copies))})
    return result


def set_statistics(env: gym.Env, statistics: Statistics | None, frozen: bool) -> None:
    """Give an env the statistics that a model was trained with. None means that the model does not tell."""
    normalisers = _normalisers(env)
    if statistics is None:
        if normalisers:
            notice("warning: this model holds no statistics for NormalizeObservation, so they start empty")
        return
    if len(normalisers) != len(statistics):
        raise UserError(
            f"the model was trained behind {len(statistics)} wrapper(s) such as NormalizeObservation, and this env has "
            f"{len(normalisers)}: use the make_env that it was trained with"
        )
    for running, saved in zip(normalisers, statistics, strict=True):
        if np.shape(running.mean) not in ((), np.shape(saved["mean"])):  # A single number grows at its first update.
            raise UserError(
                f"the model normalises observations of shape {np.shape(saved['mean'])}, "
                f"and this env's have {np.shape(running.mean)}"
            )
        dtype = np.result_type(np.asarray(running.mean), np.float32)
        running.mean, running.var = np.array(saved["mean"], dtype), np.array(saved["var"], dtype)
        running.count = saved["count"]
        if frozen:
            running.update = _keep
