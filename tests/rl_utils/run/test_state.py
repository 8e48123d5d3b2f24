"""What research code gives to `run.resume`: each kind resumes exactly, or is refused before the first step."""

import random
import threading
from collections import defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from helpers import DATA
from stable_baselines3.common.running_mean_std import RunningMeanStd as SB3RunningMeanStd

from rl_utils import checkpoint
from rl_utils.errors import UserError

Transition = namedtuple("Transition", "obs reward")
BLANK = np.zeros(2)


def make_state():
    critics = [torch.nn.Linear(2, 1) for _ in range(2)]
    log_alphas = [torch.zeros(1, requires_grad=True)]
    optimizers = tuple(torch.optim.Adam([*critic.parameters(), *log_alphas]) for critic in critics)
    zeros = torch.zeros(2)
    return {
        "ensemble": {"critics": critics, "optimizers": optimizers, "log_alphas": log_alphas},
        "schedulers": [{"step": torch.optim.lr_scheduler.MultiStepLR(each, [2, 5])} for each in optimizers],
        "statistics": [RunningMeanStd(), RunningMeanStd(shape=(2,), dtype=np.float32), SB3RunningMeanStd()],
        "generators": (np.random.default_rng(0), np.random.RandomState(0), random.Random(0), torch.Generator()),
        "mean": np.zeros(()),
        "single": 0.0,
        "promoted": np.zeros(2, int),
        "grown": np.empty(0),
        "hidden_state": (zeros, zeros),
        "frames": deque([BLANK] * 3, maxlen=3),
        "h": (shared := torch.zeros(1)),
        "c": shared,
        "replay": deque(maxlen=4),
        "seen": set(),
        "returns": defaultdict(lambda: deque(maxlen=2)),
    }


def advance(state, step):
    ensemble = state["ensemble"]
    for critic, optimizer, scheduler in zip(
        ensemble["critics"], ensemble["optimizers"], state["schedulers"], strict=True
    ):
        optimizer.zero_grad()
        (critic(torch.ones(2)) + ensemble["log_alphas"][0]).square().sum().backward()
        optimizer.step()
        scheduler["step"].step()
    new, old, python, of_torch = state["generators"]
    noise = new.random() + old.randn() + python.random() + torch.rand(1, generator=of_torch).item()
    for statistics in state["statistics"]:
        statistics.update(new.normal(size=(3, 2)))
    state["mean"] = state["mean"] + noise
    state["single"] = state["single"] + np.float32(noise)
    state["promoted"] = state["promoted"] + noise
    state["grown"] = np.append(state["grown"], noise)
    h, c = state["hidden_state"]
    state["hidden_state"] = (h + noise, c - h)
    state["h"], state["c"] = state["h"] + 1, state["c"] - 1
    state["frames"].append(new.random(2))
    state["replay"].append(Transition(new.random(2), np.float32(noise)))
    state["seen"].add((step, "cell"))
    state["returns"][step % 2].append(np.int16(step))


def describe(state):
    """Every value with its type, without the help of `snapshot`."""
    ensemble = state["ensemble"]
    rest = {key: value for key, value in state.items() if key not in ("ensemble", "schedulers", "statistics")}
    rest |= {"generators": None, "seen": sorted(state["seen"]), "returns": dict(state["returns"])}
    rest |= {"types": [type(state["single"]), type(state["mean"]), [type(x) for x in state["returns"][0]]]}
    weights = [weight.tolist() for critic in ensemble["critics"] for weight in critic.parameters()]
    rates = [optimizer.param_groups[0]["lr"] for optimizer in ensemble["optimizers"]]
    with np.printoptions(precision=17):
        return repr([rest, weights, rates, ensemble["log_alphas"], [vars(each) for each in state["statistics"]]])


def trained(steps, state=None):
    torch.manual_seed(0)
    state = state or make_state()
    for step in steps:
        advance(state, step)
    return state


@pytest.mark.parametrize("stop", [0, 1, 4])
def test_each_kind_of_state_resumes_exactly(stop):
    checkpoint.check_savable(make_state())
    checkpoint.save("state.zip", checkpoint.snapshot(trained(range(stop))))
    torch.manual_seed(1)
    resumed = make_state()
    replay = resumed["replay"]
    checkpoint.restore(resumed, checkpoint.load("state.zip"))
    assert resumed["replay"] is replay
    assert not BLANK.any()
    assert describe(trained(range(stop, 6), resumed)) == describe(trained(range(6)))


def test_the_sample_of_version_5_opens():
    """It is `checkpoint.snapshot` of the expected values."""
    state = {"networks": [torch.nn.Linear(1, 1, bias=False)]}
    checkpoint.restore(state, checkpoint.load(DATA / "formats" / "state_v5.zip"))
    assert state["networks"][0].weight.item() == 3
    assert state["replay"] == deque([(1, 0.5)])
    assert state["replay"].maxlen == 4
    assert state["replay"][0].reward.dtype == np.float32
    assert state["seen"] == {7}


class Holder:
    def __init__(self, content):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (threading.Lock(), "save extra, a lock"),
        ({"a": [1, lambda: 2]}, r"save extra\['a'\]\[1\], a function"),
        (deque([SimpleNamespace(x=1)]), r"save extra\[0\], a SimpleNamespace: .* vars\(\)"),
        ([Holder(object())], r"save extra\[0\]\['content'\], a object"),
        (np.array([None]), "save extra: .* numeric dtypes"),
        (torch.nn.Linear(1, 1).bfloat16(), r"save extra\['weight'\]"),
        ({frozenset(): 1}, "keys of extra"),
        (SimpleNamespace(state_dict=dict), "restore extra, .* no load_state_dict"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name(value, cause):
    with pytest.raises(UserError, match=cause):
        checkpoint.check_savable({"fine": 1, "extra": value})


@pytest.mark.parametrize("count", [0, 1])
def test_networks_that_the_script_has_not_made_yet_are_not_replaced_by_their_weights(count):
    saved = checkpoint.snapshot({"opponents": [torch.nn.Linear(1, 1) for _ in range(2)]})
    with pytest.raises(UserError, match="opponents was saved with 2 objects"):
        checkpoint.restore({"opponents": [torch.nn.Linear(1, 1)] * count}, saved)


def test_an_array_of_another_shape_is_refused():
    with pytest.raises(UserError, match=r"tree was saved with shape \(3,\), and now has \(2,\)"):
        checkpoint.restore({"tree": np.zeros(2)}, checkpoint.snapshot({"tree": np.zeros(3)}))
