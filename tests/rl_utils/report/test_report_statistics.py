"""The statistics, against values worked out on paper."""

import itertools

import ale_py
import gymnasium as gym
import numpy as np
import pytest

from rl_utils._display.plots import mean_curve
from rl_utils.report._atari import RANDOM_AND_HUMAN, find_game
from rl_utils.report._references import find_references
from rl_utils.report._statistics import aggregate, mean_and_std, probability_of_improvement


def test_the_iqm_is_over_runs_and_the_median_and_mean_are_over_games():
    # Sorted, the runs are 0 1 2 | 3 4 5 6 7 8 | 9 10 100, and the games' means are 3, 4.5 and 31.25.
    games = [[0, 1, 2, 9], [3, 4, 5, 6], [7, 8, 10, 100]]
    values = {name: estimate.value for name, estimate in aggregate(games, seed=0).items()}
    assert values == pytest.approx({"IQM": 33 / 6, "Median": 4.5, "Mean": 38.75 / 3, "Optimality gap": 1 / 12})


def test_a_game_with_more_seeds_counts_once_in_the_mean():
    assert aggregate([[0, 0, 0, 0, 0, 0], [1, 1]], seed=0)["Mean"].value == 0.5


def test_the_interval_is_that_of_a_binomial():
    """A resample of five 0s and five 1s has Binomial(10, 1/2) ones. P(at most 1) is 1.1%, and P(at most 2) 5.5%."""
    assert aggregate([[0, 1] * 5], seed=0)["Mean"] == pytest.approx((0.5, 0.2, 0.8))


def test_the_bootstrap_draws_seeds_within_each_game():
    """Drawing games, or runs across games, would give an interval here."""
    for estimate in aggregate([[0, 0, 0], [1, 1, 1], [5, 5, 5]], seed=0).values():
        assert estimate.low == pytest.approx(estimate.value) and estimate.high == pytest.approx(estimate.value)


def test_the_intervals_are_the_percentiles_of_every_possible_resample():
    games = [[0.1, 0.9, 0.4], [2.0, 0.3, 1.1], [0.55, 3.3]]
    exact = {"IQM": [], "Median": [], "Mean": [], "Optimality gap": []}
    for resample in itertools.product(*(itertools.product(game, repeat=len(game)) for game in games)):
        means = sorted(sum(game) / len(game) for game in resample)
        exact["IQM"].append(sum(sorted(itertools.chain(*resample))[2:6]) / 4)
        exact["Optimality gap"].append(1 - sum(sum(min(x, 1) for x in game) / len(game) for game in resample) / 3)
        exact["Median"].append(means[1])
        exact["Mean"].append(sum(means) / 3)
    for name, (_, low, high) in aggregate(games, seed=0).items():
        bounds = np.percentile(exact[name], [2.2, 2.8, 97.2, 97.8])
        assert bounds[0] - 1e-9 <= low <= bounds[1] + 1e-9 and bounds[2] - 1e-9 <= high <= bounds[3] + 1e-9


def test_a_score_above_the_humans_closes_no_gap():
    assert aggregate([[0.5, 9], [-0.5, 1]], seed=0)["Optimality gap"].value == (0.5 + 0 + 1.5 + 0) / 4


def test_the_probability_of_improvement():
    # On the first game X wins 3 of 6 pairings and ties 1, and on the second it wins all.
    assert probability_of_improvement([[1, 3], [5]], [[0, 2, 3], [4]], seed=0) == (
        pytest.approx((3.5 / 6 + 1) / 2),
        None,
        None,
    )
    # Half of X's seeds win, so a resample's wins are Binomial(10, 1/2).
    assert probability_of_improvement([[0, 2] * 5], [[1, 1]], seed=0) == pytest.approx((0.5, 0.2, 0.8))


def test_the_bootstrap_is_seeded():
    games = np.random.default_rng(0).random((2, 7))
    assert aggregate(games, seed=0) == aggregate(games, seed=0) != aggregate(games, seed=1)


def test_one_seed_gives_no_interval_and_no_std():
    assert aggregate([[1, 3], [4]], seed=0)["Mean"] == (3, None, None)
    assert mean_and_std([4]) == (4, None) and mean_and_std([1, 3, 5]) == (3, 2)


def test_a_curve_interpolates_its_seeds_but_never_extends_them():
    steps, mean, std = mean_curve([np.array([[10, 0], [30, 4]]), np.array([[10, 2], [20, 6]])])
    assert steps.tolist() == [10, 20, 30] and mean.tolist() == [1, 4, 4]
    np.testing.assert_allclose(std, [2**0.5, 8**0.5, np.nan])


def test_all_57_games_are_known_by_their_env_ids():
    gym.register_envs(ale_py)
    assert len(RANDOM_AND_HUMAN) == 57
    for name, (random, human) in RANDOM_AND_HUMAN.items():
        assert f"ALE/{name}-v5" in gym.registry and random < human
        older_ids = [f"{name}NoFrameskip-v4", f"{name}-v0", f"ale_py:{name}Deterministic-v4"]
        for env_id in (f"ALE/{name}-v5", *(older_ids if older_ids[0] in gym.registry else [])):
            assert find_game(env_id).name == name


@pytest.mark.parametrize(
    "env_id",
    ["Hopper-v4", "ALE/Tetris-v5", "MinAtar/Breakout-v0", "Breakout-v1", "Surround-v0", "my_envs:Tennis-v0", "Pong"],
)
def test_other_envs_get_no_atari_scores(env_id):
    assert find_references([env_id], {}).by_env == {}


def test_normalised_scores():
    """Pong is (-9.7 + 20.7) / 35.3, and the others are the ends of the scale."""
    references = find_references(["PongNoFrameskip-v4", "ALE/Skiing-v5", "ALE/VideoPinball-v5"], {})
    pong, skiing, pinball = references.by_env.values()
    assert pong.normalise(-9.7) == pytest.approx(0.3116, abs=1e-4)
    assert skiing.normalise(-4336.9) == 1
    assert pinball.normalise(16256.9) == 0
