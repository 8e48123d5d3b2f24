import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from dataset_helpers import SAMPLES, assert_same, packed, whole
from helpers import PONG_DATA, Lamp

from rl_utils import datasets
from rl_utils.errors import UserError


def recorded(size, padding):
    def make_env(env_id):
        return gym.wrappers.FrameStackObservation(Lamp(), size, padding_type=padding)

    datasets.record_policy(make_env, "lamp", lambda obs: [1], 300, f"{size}.clips")
    dataset = datasets.read(f"{size}.clips")
    dataset.origin = datasets.Origin(padding=padding)  # An env with no spec does not tell.
    return dataset


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize(("stored", "wanted"), [(4, 1), (4, 2), (1, 3), (4, 7)])
def test_a_new_stack_size_gives_what_gymnasium_would_have(stored, wanted, padding):
    assert_same(whole(datasets.restack(recorded(stored, padding), wanted)), whole(recorded(wanted, padding)))


def test_history_does_not_reach_over_a_gap(monkeypatch):
    monkeypatch.setattr(datasets._clips.share, "_RUN_ROWS", 20)
    source = datasets.read(SAMPLES / "minari/v0.5.4_stacked")
    rows = whole(datasets.restack(packed(source, fraction=0.5), 5))
    assert not rows.episode_starts[10] and np.array_equal(rows.observations[10, 0], rows.observations[10, 1])
    assert np.array_equal(rows.observations[11:20], whole(datasets.restack(source, 5)).observations[21:30])


def test_shuffled_stacks_cannot_grow():
    with pytest.raises(UserError, match="shuffled stacks of 4 frames"):
        datasets.restack(datasets.read(SAMPLES / "rl_unplugged/full_shard"), 5)


def sb3_buffer(obs, next_obs):
    from stable_baselines3.common.buffers import ReplayBuffer

    buffer = ReplayBuffer(9, gym.spaces.Box(0, 255, obs.shape[1:], np.uint8), gym.spaces.Discrete(6), "cpu")
    for row in range(len(obs)):
        buffer.add(obs[row], next_obs[row], np.array(row % 6), 0, False, [{}])
    Path("buffer.pkl").write_bytes(pickle.dumps(buffer))
    return "buffer.pkl"


@pytest.mark.parametrize("channel_axis", [1, 3])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_sb3_stacks_of_any_size(size, channel_axis):
    source = whole(PONG_DATA)
    obs, next_obs = source.observations[:8, -size:], source.next_observations[:8, -size:]
    rows = whole(sb3_buffer(np.moveaxis(obs, 1, channel_axis), np.moveaxis(next_obs, 1, channel_axis)))
    assert_same((rows.observations, rows.next_observations), (obs, next_obs))


def test_colour_is_not_taken_for_three_frames():
    colour = whole(PONG_DATA).observations[:9, -1, :, :, None] // np.uint8([1, 2, 3])
    with pytest.raises(UserError, match="in colour"):
        whole(sb3_buffer(colour[:-1], colour[1:]))
