"""The success rate, from an env's `info` to the logs, the status, the report and the model card."""

import csv
import json
from contextlib import closing
from pathlib import Path
from unittest import mock

import gymnasium as gym
import huggingface_hub
import numpy as np
import pytest
import torch
from helpers import ddpg, interrupted_at, main, scalars, train

from rl_utils._display import plots
from rl_utils.envs import Envs
from rl_utils.evaluation import Games, Scores
from rl_utils.huggingface import _model_card
from rl_utils.pixels import ActionRepeat
from rl_utils.report._report import report

pytestmark = pytest.mark.filterwarnings("ignore")


class Reach(gym.Env):
    """About half the episodes succeed, at the first of their six steps only. Those score 1, and the others 0."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, tell=lambda success: {"success": success}):
        self.tell = tell

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.lucky = 0, self.np_random.random() < 0.5
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        success = self.lucky and self.steps == 1
        return np.zeros(1, np.float32), float(success), False, self.steps == 6, self.tell(success)


gym.register("Reach-v0", Reach)


def idle(obs):
    return np.zeros((len(obs), 1), np.float32)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda _: Reach(),
        lambda _: Reach(lambda success: {"is_success": np.float32(success)}),
        lambda _: Reach(lambda success: {"succeed": torch.tensor([success])}),
        lambda _: Reach(lambda success: {"success": True} if success else {}),
        lambda _: ActionRepeat(Reach(), 2),
        lambda _: type("Ours", (Reach,), {"__module__": "rl_utils.robots"})(),
    ],
)
def test_an_episode_succeeds_if_any_step_did(make_env):
    for max_steps in (2, 100):
        scores = Games(make_env, "", 12, max_steps=max_steps).play(idle)
        assert 0 < scores.success_rate == sum(scores) / 12 < 1
    with closing(Envs(make_env, "", 3, 0)) as envs:
        for _ in range(60):
            envs.step(idle(envs.observations))
        assert 0 < envs.recent_success_rate == sum(score for score, _ in envs.pop_finished_games()[-20:]) / 20 < 1


@pytest.mark.parametrize("info", [{}, {"success": "no"}, {"success": None}, {"success": [1, 0]}, {"success": np.nan}])
def test_what_is_no_truth_value_gives_no_rate(info):
    assert Games(lambda _: Reach(lambda _: info), "", 2).play(idle).success_rate is None


def test_the_outermost_wrapper_that_tells_is_believed():
    class Strict(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"success": False}

    assert Games(lambda _: Strict(ActionRepeat(Reach(), 2)), "", 12).play(idle).success_rate == 0


def test_a_run_shows_it_everywhere_and_resumes_it(capsys, monkeypatch):
    flags = "--env-id", "Reach-v0", "--eval-episodes", 8, "--eval-frequency", 40
    whole = train(ddpg, *flags, run_dir="whole")
    rate = scalars(whole, "eval/mean_return")[-1][1]
    assert 0 < rate < 1 and capsys.readouterr().err.count(f"success rate {rate:.0%}") == 3
    returns = [score for _, score in scalars(whole, "charts/episodic_return")]
    expected = np.cumsum(returns) / np.arange(1, 21)
    assert [value for _, value in scalars(whole, "charts/success_rate")] == pytest.approx(expected)

    with interrupted_at(6 * returns.index(1, 8) + 3):  # after an episode's success, and before its end
        train(ddpg, *flags)
    run = train(ddpg, *flags)
    for tag in ("charts/success_rate", "eval/success_rate"):
        assert scalars(run, tag) == scalars(whole, tag)
    assert json.loads((run / "status.json").read_text())["success_rates"] == [[40, rate], [80, rate], [120, rate]]

    main(ddpg, "--evaluate", run)
    assert f"success rate {rate:.0%}" in capsys.readouterr().out
    monkeypatch.setattr(plots, "learning_curves", mock.Mock())
    report([run], Path("report"), env_ids=[], split_by=[], ignore=[], seed=0)
    assert f" {rate:.0%} " in capsys.readouterr().out
    (row,) = csv.DictReader(Path("report/scores.csv").read_text().splitlines())
    assert float(row["final_success_rate_mean"]) == rate


@pytest.mark.parametrize(("scores", "shown"), [(Scores([1, 2], 0.5), True), (Scores([1, 2]), False), ([1, 2], False)])
def test_the_model_card_shows_it(scores, shown):
    card = _model_card.render(
        huggingface_hub, ddpg.Args(), {}, scores, "a/b", "DDPG", None, modules=[], bare=True, metadata={}
    )
    results = {result.metric_type: result.metric_value for result in huggingface_hub.ModelCard(card).data.eval_results}
    assert ("Success rate **50%**" in card) == (results.get("success_rate") == "0.50") == shown
