"""Scores over games, as Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice", define them."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from rl_utils._display.plots import Estimate

MEASURES = ("IQM", "Median", "Mean")
RESAMPLES = 50_000  # as in that paper's library, rliable
_SCORES_IN_A_BATCH = 2_000_000  # This bounds the memory of resampling.


def aggregate(games: Sequence[Sequence[float]], seed: int) -> dict[str, Estimate]:
    """Each measure with its 95% interval. `games` holds, for each game, one normalised score a seed.

    The bootstrap is stratified: a resample keeps every game, and draws that game's seeds with replacement.
    So the interval says how much the result depends on the seeds, and not on the choice of games.
    """
    samples = [np.asarray(scores, dtype=np.float64) for scores in games]
    values = _measures(*samples, axis=-1)
    if min(map(len, samples)) < 2:  # One seed says nothing about how seeds vary.
        return {name: Estimate(float(value)) for name, value in zip(MEASURES, values, strict=True)}

    # SciPy resamples each sample on its own, so one sample for each game is what makes this stratified.
    low, high = stats.bootstrap(
        samples,
        _measures,
        method="percentile",
        confidence_level=0.95,
        n_resamples=RESAMPLES,
        batch=max(_SCORES_IN_A_BATCH // sum(map(len, samples)), 1),
        vectorized=True,
        rng=np.random.default_rng(seed),
    ).confidence_interval
    return {name: Estimate(float(values[i]), float(low[i]), float(high[i])) for i, name in enumerate(MEASURES)}


def _measures(*games: np.ndarray, axis: int) -> np.ndarray:
    """The measures, in the order of MEASURES. A game's seeds lie along `axis`; any axis before it counts resamples."""
    # The interquartile mean is over runs: it drops the lowest and the highest quarter of all of them.
    all_runs = np.concatenate(games, axis=axis)
    iqm = stats.trim_mean(all_runs, 0.25, axis=axis)
    # The median and the mean are over games, each of which counts with the mean of its seeds.
    game_means = np.stack([scores.mean(axis=axis) for scores in games])
    return np.stack([iqm, np.median(game_means, axis=0), game_means.mean(axis=0)])


def mean_and_spread(scores: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and the sample standard deviation (over n - 1), which one score does not have."""
    spread = float(np.std(scores, ddof=1)) if len(scores) > 1 else None
    return float(np.mean(scores)), spread
