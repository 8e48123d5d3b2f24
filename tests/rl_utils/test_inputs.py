"""Any env, as the scripts' networks see it."""

import dataclasses

import cv2
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from helpers import SCRIPTS, anyppo, ddpg, dqn, main, ppo, rainbow, refusal, rnnsac, spaces, train
from toy_envs import Spaces

from rl_utils import cli, inputs
from rl_utils.envs import Envs
from rl_utils.errors import UserError


def on_spaces(observations="rgb", actions="discrete"):
    return "--env-id", "Spaces-v0", "--env-kwargs", f"observations={observations}", f"actions={actions}"


@pytest.mark.parametrize("script", [dqn, rainbow, ppo])
def test_another_env_keeps_its_colours_its_rewards_and_its_steps(script):
    args = cli.parse(script.Args, [*on_spaces(actions="integer-box")])
    ours, bare = script.env_maker(args)(args.env_id), Spaces("rgb", "integer-box")
    for act in (lambda env: env.reset(seed=0), lambda env: env.step(np.uint8([100, 150]))):
        (seen, *outcome), (image, *expected) = act(ours), act(bare)
        assert np.array_equal(seen, image.transpose(2, 0, 1)[None])
        assert outcome == expected


def test_flags_shrink_gray_and_stack():
    ours, bare = inputs.NamedInputs(Spaces("rgb"), image_size=20, grayscale=True, frame_stack=3), Spaces("rgb")
    images = [bare.reset(seed=0)[0], bare.step(0)[0]]
    first, second = (
        cv2.cvtColor(cv2.resize(x, (20, 20), interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2GRAY) for x in images
    )
    ours.reset(seed=0)
    seen = ours.step(0)[0]
    assert np.array_equal(seen["observation"][:, 0], [first, first, second])
    assert ours.observation_space.contains(seen)


def test_the_stack_is_four_on_atari_and_one_elsewhere_unless_it_is_given():
    assert cli.parse(dqn.Args, ["--env-id", "ale_py:ALE/Pong-v5"]).frame_stack == 4
    assert cli.parse(ppo.Args, ["--env-id", "Spaces-v0"]).frame_stack == 1
    given = cli.parse(ppo.Args, ["--env-id", "Spaces-v0", "--frame-stack", "4"])
    assert given.frame_stack == 4
    assert dataclasses.replace(given, seed=2).frame_stack == 4
    assert dqn.Args(env_id="Spaces-v0", frame_stack=4).frame_stack == 4


def test_a_discrete_observation_is_one_hot_and_a_cube_has_its_channels_last():
    number, cube = Spaces("discrete").reset(seed=0)[0], Spaces("grid").reset(seed=0)[0]
    assert (
        inputs.NamedInputs(Spaces("discrete")).reset(seed=0)[0]["observation"].tolist()
        == np.eye(5)[number - 2].tolist()
    )
    assert np.array_equal(inputs.NamedInputs(Spaces("grid")).reset(seed=0)[0]["observation"][0, 3], cube[..., 3])


@pytest.mark.parametrize("network", [dqn.QNetwork, rainbow.QNetwork, ppo.Agent])
@pytest.mark.parametrize("space", [Box(0, 1, (4, 36, 36)), Box(-1, 1, (1, 3, 9, 9)), Box(0, 10, (2, 9, 9), np.uint8)])
def test_black_is_0_and_white_is_1_whatever_the_space_calls_them(network, space):
    model, seen = network(spaces(space, Discrete(2))), []
    model.network[0].register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    model(torch.tensor(np.stack([space.low, space.high])))
    assert seen[0][0].unique().tolist() == [0]
    assert seen[0][1].unique().tolist() == [1]


@pytest.mark.parametrize(
    ("script", "observations"),
    [(dqn, "vector"), (dqn, "discrete"), (dqn, "grid"), (dqn, "rgb"), (rainbow, "float"), (ppo, "channels-first")],
)
def test_the_atari_scripts_train_resume_and_evaluate_elsewhere(script, observations, capsys):
    train(script, *on_spaces(observations))
    main(script, "--resume", "run", "--total-timesteps", 80)
    main(script, "--evaluate", "run", "--eval-episodes", 2)
    assert "over 2 episodes" in capsys.readouterr().out


def test_dqns_buffer_for_vectors_is_no_larger_than_cleanrls():
    envs = Envs(dqn.make_env, "CartPole-v1", 1, 0)
    rb = dqn.CompressedReplayBuffer(100, envs.single_observation_space, envs.single_action_space)
    for _ in range(100):
        obs, actions = envs.observations, envs.action_space.sample()
        next_obs, rewards, terminations, *_ = envs.step(actions)
        rb.add(obs, next_obs, actions, rewards, terminations)
    assert rb.nbytes <= 100 * (2 * 16 + 8 + 4 + 4)  # two observations, an action, a reward and a done


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (dqn, on_spaces(actions="multi-discrete")),
        (dqn, on_spaces("dict")),
        (dqn, ("--env-id", "Masked-v0")),
        (rainbow, on_spaces("vector")),
        (ppo, on_spaces(actions="box")),
        (ppo, on_spaces(actions="multi-binary")),
        (rnnsac, ("--env-id", "Masked-v0")),
        (rnnsac, on_spaces("vector", "multi-binary")),
        (ddpg, on_spaces("vector", "integer-box")),
        (ddpg, on_spaces("vector", "huge-box")),
        (ddpg, on_spaces("vector", "discrete")),
        (SCRIPTS["drqv2"], on_spaces("rgb", "multi-binary")),
    ],
)
def test_a_refusal_names_a_script_that_then_trains(script, flags, capsys):
    assert "ppo_compressed.py" in refusal(capsys, train, script, *flags)
    train(anyppo, *flags)


@pytest.mark.parametrize("flags", [("--image-size", 64), ("--env-id", "Spaces-v0", "--sticky-actions")])
def test_a_flag_that_would_do_nothing_is_refused(flags, capsys):
    assert "no effect" in refusal(capsys, train, dqn, *flags)


def test_atari_takes_a_module_and_keyword_arguments():
    assert dqn.make_env("ale_py:ALE/Pong-v5", env_kwargs={"full_action_space": True}).action_space.n == 18


class GivesMask(gym.Env):
    observation_space = Box(0, 1, (1,))

    def __init__(self, action_space, mask):
        self.action_space, self.mask = action_space, mask

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {"action_mask": self.mask}


def mask_seen(action_space, mask):
    return inputs.ActionMasks(inputs.NamedInputs(GivesMask(action_space, mask))).reset()[0]["action_mask"]


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (Discrete(3), [True, False, True], [[1, 0, 1]]),
        (MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 1, 0])), [[0, 1, 0], [1, 1, 0]]),
        (MultiDiscrete([2, 3]), np.array([0, 1, 1, 1, 0]), [[0, 1, 0], [1, 1, 0]]),
        (MultiBinary(3), np.int8([0, 1, 2]), [[1, 0], [0, 1], [1, 1]]),
        (MultiBinary(2), np.array([True, False, True, True]), [[1, 0], [1, 1]]),
        (MultiDiscrete([1, 2]), None, [[1, 0], [1, 1]]),
    ],
)
def test_each_form_of_a_mask(space, mask, expected):
    assert mask_seen(space, mask).tolist() == expected


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (Discrete(3), [1, 0]),
        (Discrete(2), [0, 0]),
        (Discrete(2), [0, -np.inf]),
        (Box(0, 1), [1]),
        (MultiBinary(2), [True] * 2),
    ],
)
def test_a_mask_without_a_plain_meaning_is_refused(space, mask):
    with pytest.raises(UserError, match="action_mask"):
        mask_seen(space, mask)


def test_continuous_actions_are_stretched_clipped_and_rounded():
    assert inputs.FlatActions(Spaces(actions="box")).action(np.float32([0.5, -7])).tolist() == [[13, -7]]
    assert inputs.FlatActions(Spaces(actions="box")).action(np.float32([-3, 7])).tolist() == [[10, 0]]
    assert inputs.FlatActions(Spaces(actions="integer-box")).action(np.float32([0.1, 1])).tolist() == [155, 200]
    assert inputs.FlatActions(Spaces(actions="huge-box")).action(np.float32([0.5, -2])).tolist() == [0.5, -2]


@pytest.mark.slow
def test_a_render_can_stand_in_for_the_observation():
    ours, bare = anyppo.make_env("CartPole-v1", observe_render=True), gym.make("CartPole-v1", render_mode="rgb_array")
    bare.reset(seed=3)
    assert np.array_equal(ours.reset(seed=3)[0]["observation"][0], bare.render().transpose(2, 0, 1))


def test_an_action_is_never_repeated_against_a_mask(capsys):
    assert "--frame-skip" in refusal(capsys, train, anyppo, "--env-id", "Masked-v0", "--frame-skip", 2)
