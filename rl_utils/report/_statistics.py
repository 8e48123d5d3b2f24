"""Scores over games, as Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice", define them."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from rl_utils._display.plots import Estimate

MEASURES = ("IQM", "Median", "Mean", "Optimality gap")
RESAMPLES = 50_000  # as in that paper's library, rliable
_PAIR_RESAMPLES = 2000  # likewise, for the probability of improvement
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
    # The optimality gap is how far a run falls short of the human's 1, on average. A higher score makes up for nothing.
    gap = np.mean([np.maximum(1 - scores, 0).mean(axis=axis) for scores in games], axis=0)
    return np.stack([iqm, np.median(game_means, axis=0), game_means.mean(axis=0), gap])


def probability_of_improvement(x: Sequence[Sequence[float]], y: Sequence[Sequence[float]], seed: int) -> Estimate:
    """The chance that a run of X beats a run of Y on a game drawn at random. Both hold the same games, in one order."""
    samples = [np.asarray(scores, dtype=np.float64) for scores in (*x, *y)]
    value = float(_share_of_wins(*samples, axis=-1))
    if min(map(len, samples)) < 2:
        return Estimate(value)
    low, high = stats.bootstrap(
        samples,
        _share_of_wins,
        method="percentile",
        n_resamples=_PAIR_RESAMPLES,
        batch=max(_SCORES_IN_A_BATCH // max(map(len, samples)) ** 2, 1),
        vectorized=True,
        rng=np.random.default_rng(seed),
    ).confidence_interval
    return Estimate(value, float(low), float(high))


def _share_of_wins(*samples: np.ndarray, axis: int) -> np.ndarray:
    """The first half of the samples are X's games. Each seed of X meets each of Y, and a tie is half a win."""
    games = len(samples) // 2
    shares = []
    for x, y in zip(samples[:games], samples[games:], strict=True):
        leads = np.moveaxis(x, axis, -1)[..., :, None] - np.moveaxis(y, axis, -1)[..., None, :]
        shares.append(np.heaviside(leads, 0.5).mean(axis=(-2, -1)))
    return np.mean(shares, axis=0)


def mean_and_std(scores: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and the sample standard deviation (over n - 1), which one score does not have."""
    std = float(np.std(scores, ddof=1)) if len(scores) > 1 else None
    return float(np.mean(scores)), std
