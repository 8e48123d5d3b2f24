import json
from pathlib import Path

import pytest
from helpers import ddpg, main, refusal, train, weights
from hypothesis import given
from hypothesis import strategies as st

from rl_utils import cli
from rl_utils.envs import making
from rl_utils.errors import UserError
from rl_utils.flags.keywords import format_keywords, parse_keywords


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("a=5", 5),
        ("a=-1e-3", -0.001),
        ("a=True", True),
        ("a=false", False),
        ("a=None", None),
        ("a=4x4", "4x4"),
        ("a='5'", "5"),
        ("a=", ""),
        ("a=b=c", "b=c"),
        ("a=inf", float("inf")),
        ("a=(3, 4)", [3, 4]),
        ("a={'b': [1]}", {"b": [1]}),
        ('{"a": 2}', 2),
        ("a=open('made', 'w')", "open('made', 'w')"),
    ],
)
def test_a_value_is_read_and_never_run(word, value):
    parsed = cli.parse(ddpg.Args, ["--env-kwargs", word, "--seed", "3"]).env_kwargs
    assert parsed == {"a": value}
    assert type(parsed["a"]) is type(value)
    assert not Path("made").exists()


@pytest.mark.parametrize("word", ["size", "=5", "a=[3,", "a={1: 2}", "a=[print(1)]"])
def test_a_word_that_is_not_plain_is_refused(word):
    with pytest.raises(UserError, match="--env-kwargs"):
        parse_keywords([word])


@given(st.recursive(st.none() | st.booleans() | st.integers() | st.text("a1 ='[.-"), st.lists, max_leaves=4))
def test_formatting_is_undone_by_parsing(value):
    assert parse_keywords(format_keywords({"name": value})) == {"name": value}


def test_they_reach_the_env_and_hold_on_resume_and_in_evaluation(capsys):
    train(ddpg, "--env-kwargs", "g=2.5", "max_episode_steps=7", "--total-timesteps", 60, run_dir="cut")
    main(ddpg, "--resume", "cut", "--total-timesteps", 120)
    train(ddpg, "--env-kwargs", "g=2.5", "max_episode_steps=7", run_dir="whole")
    train(ddpg, "--env-kwargs", "max_episode_steps=7", run_dir="earth")
    assert weights("cut").equal(weights("whole"))
    assert not weights("earth").equal(weights("whole"))
    assert json.loads(Path("cut/args.json").read_text())["env_kwargs"] == {"g": 2.5, "max_episode_steps": 7}
    assert "--env-kwargs cannot change" in refusal(capsys, main, ddpg, "--resume", "cut", "--env-kwargs", "g=3")
    main(ddpg, "--evaluate", "cut", "--eval-episodes", 1)
    score = float(capsys.readouterr().out.split("returns: ")[1].split()[0])
    assert score > -7 * 16.3  # Pendulum's worst reward, for 7 steps and not 200


def test_an_argument_that_the_env_lacks_is_named(capsys):
    assert "takes no argument gravity" in refusal(capsys, train, ddpg, "--env-kwargs", "gravity=2")


def test_a_class_needs_no_registering():
    env = making.make("gymnasium.envs.classic_control:PendulumEnv", env_kwargs={"g": 2})
    assert env.unwrapped.g == 2
