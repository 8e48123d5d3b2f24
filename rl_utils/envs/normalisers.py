"""The statistics of Gymnasium's `NormalizeObservation`, which are as much a part of a model as its weights."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rl_utils.envs.guard import layers
from rl_utils.errors import UserError, notice

Statistics = list[dict[str, Any]]  # the mean, var and count of each such wrapper, from the outside in, as plain data


def _normalisers(env: gym.Env) -> list[Any]:
    return [layer for layer in layers(env) if isinstance(layer, gym.wrappers.NormalizeObservation)]


def statistics_of(env: gym.Env) -> Statistics:
    running = [layer.obs_rms for layer in _normalisers(env)]
    return [{"mean": each.mean, "var": each.var, "count": each.count} for each in running]


def pooled(of_each_env: Sequence[Statistics]) -> Statistics:
    """Each env keeps its own statistics. These are those of all their observations together."""
    result = []
    for copies in zip(*of_each_env, strict=True):
        counts = [copy["count"] for copy in copies]
        mean = np.average([copy["mean"] for copy in copies], axis=0, weights=counts)
        # The law of total variance: the variance within each env, and that of the envs' means.
        squares = [copy["var"] + (copy["mean"] - mean) ** 2 for copy in copies]
        var = np.average(squares, axis=0, weights=counts)
        result.append({"mean": mean.tolist(), "var": var.tolist(), "count": float(sum(counts))})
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
            f"the model was trained behind {len(statistics)} NormalizeObservation wrapper(s), and this env has "
            f"{len(normalisers)}: use the make_env that it was trained with"
        )
    for layer, saved in zip(normalisers, statistics, strict=True):
        running = layer.obs_rms
        if np.shape(saved["mean"]) != running.mean.shape:
            raise UserError(
                f"the model normalises observations of shape {np.shape(saved['mean'])}, "
                f"and this env's have {running.mean.shape}"
            )
        running.mean = np.array(saved["mean"], running.mean.dtype)
        running.var = np.array(saved["var"], running.var.dtype)
        running.count = saved["count"]
        if frozen:
            layer.update_running_mean = False
