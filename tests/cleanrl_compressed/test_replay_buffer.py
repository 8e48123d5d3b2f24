import itertools
import multiprocessing
import os

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import FAMILIES, dqn
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_utils import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*keep them in an ndarray")  # These tests' images are tiny.

ACTIONS = gym.spaces.Discrete(1000)
# shape of a stack with its frames first, dtype, the axis that they are moved to, the axis that the buffer is told
LAYOUTS = [
    ((4, 12, 12), np.uint8, 0, 0),
    ((3, 7, 5), np.uint8, 0, 0),
    ((2, 6, 5, 3), np.uint8, 0, 0),
    ((4, 9, 7), np.uint8, -1, -1),
    ((4, 9, 7), np.uint8, -1, 0),
    ((4, 9, 7), np.uint8, 0, -1),
    ((1, 9, 7, 3), np.uint8, 0, None),
    ((4, 3, 3), np.float32, 0, 0),
    ((3, 5), np.float64, -1, -1),
    ((2, 1), np.int16, 0, 0),
]


def play(rng, lengths, shape, dtype, axis, padding, noise):
    """Endless transitions of one env. Some stacks do not slide, and some resets repeat the final observation."""
    frame, stack = rng.integers(0, 256, shape[1:]), None

    def new_frame():
        nonlocal frame
        frame = np.where(rng.random(frame.shape) < noise, rng.integers(0, 256, frame.shape), frame)
        return (frame / 7 if np.dtype(dtype).kind == "f" else frame).astype(dtype)

    for length in itertools.cycle(lengths):
        if stack is None or rng.random() < 0.8:
            first = new_frame()
            stack = np.stack([first * (padding == "repeat")] * (shape[0] - 1) + [first])
        for step in range(length):
            fresh = [new_frame() for _ in range(shape[0] if rng.random() < 0.1 else 1)]
            obs, stack = stack, np.concatenate((stack, fresh))[-shape[0] :]
            end = rng.choice(["terminated", "truncated"]) if step == length - 1 else None
            yield np.moveaxis(obs, 0, axis), np.moveaxis(stack, 0, axis), rng.integers(1000), rng.integers(-3, 4), end


def naive_get(history, index, n_envs, n_step, gamma):
    """From a plain list of everything that was added."""
    obs, _, action, _, _ = history[index]
    total = 0.0
    for k in range(n_step):
        _, next_obs, _, reward, end = history[index + k * n_envs]
        total += gamma**k * reward
        if end or index + (k + 1) * n_envs >= len(history):
            break
    return obs, action, next_obs, end == "terminated", total, gamma ** (k + 1)


def check_against_a_list(compression, layout, lengths, capacity, n_envs, n_step, padding, noise, steps):
    shape, dtype, axis, told_axis = layout
    games = [play(np.random.default_rng(env), lengths, shape, dtype, axis, padding, noise) for env in range(n_envs)]
    space = gym.spaces.Box(0, 255, np.moveaxis(np.empty(shape), 0, axis).shape, dtype)
    options = {"n_envs": n_envs, "compression": compression, "stack_axis": told_axis, "n_step": n_step, "gamma": 0.5}
    rb = dqn.CompressedReplayBuffer(capacity, space, ACTIONS, "cpu", **options)
    history, holder = [], {}
    obs, next_obs = np.empty((2, n_envs, *space.shape), dtype)  # the caller reuses its arrays
    for step in range(steps):
        rows = [next(game) for game in games]
        obs[:], next_obs[:], actions, rewards, ends = zip(*rows, strict=True)
        ends = np.array(ends, object)
        slots = rb.add(obs, next_obs, actions, rewards, ends == "terminated", truncations=ends == "truncated")
        obs[:] = next_obs[:] = 99
        holder |= {slot: len(history) + env for env, slot in enumerate(slots)}
        history += rows
        assert len(rb) == len(holder) == min(len(history), capacity)
        if step == steps // 2:
            state, rb = rb.state_dict(), dqn.CompressedReplayBuffer(capacity, space, ACTIONS, "cpu", **options)
            rb.load_state_dict(state)
        if step % 7 == 0 or step == steps - 1:
            for batch in (rb.get(list(holder)), rb.sample(5)):
                expected = (naive_get(history, holder[slot], n_envs, n_step, 0.5) for slot in batch.indices)
                for field, want in zip(batch, zip(*expected, strict=True), strict=False):
                    want = np.array(want, field.numpy().dtype)
                    assert field.numpy().tobytes() == want.tobytes()
                    field.zero_()  # which must not reach the buffer
                assert batch.observations.shape[1:] == space.shape
                assert batch.observations.numpy().dtype == (np.float32 if dtype == np.float64 else dtype)


@pytest.mark.parametrize("compression", [*FAMILIES, "tiles", "residuals", "auto"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_short_and_long_episodes_in_a_small_ring(compression, layout):
    check_against_a_list(compression, layout, [1, 2, 1, 3, 40], 16, 1, 3, "zero", 0.1, steps=60)


@pytest.mark.slow
@pytest.mark.parametrize("compression", [*FAMILIES, "tiles", "residuals", "auto"])
@settings(max_examples=20)
@given(
    layout=st.sampled_from(LAYOUTS),
    lengths=st.lists(st.integers(1, 150), min_size=1, max_size=4),
    capacity=st.integers(3, 90),
    n_envs=st.integers(1, 3),
    n_step=st.integers(1, 5),
    padding=st.sampled_from(["zero", "repeat"]),
    noise=st.sampled_from([0, 0.05, 1]),
    steps=st.integers(1, 150),
)
def test_every_transition_equals_what_was_added(compression, **case):
    check_against_a_list(compression, **case)


def counter(capacity=10, **options):
    return dqn.CompressedReplayBuffer(capacity, gym.spaces.Box(0, 255, (1,), np.uint8), ACTIONS, "cpu", **options)


def add(rb, obs, next_obs, reward=0, done=False, **options):
    return rb.add([[obs]], [[next_obs]], [0], [reward], [done], **options)


@pytest.mark.parametrize("end", [{"truncations": [True]}, {"done": True, "infos": [{"TimeLimit.truncated": True}]}])
def test_a_truncated_episode_keeps_its_final_observation(end):
    rb = counter()
    add(rb, 10, 11)
    add(rb, 11, 12, **end)
    add(rb, 50, 51)
    batch = rb.get([0, 1, 2])
    assert torch.cat((batch.observations, batch.next_observations), 1).tolist() == [[10, 11], [11, 12], [50, 51]]
    assert not batch.dones.any()
    assert [field.shape for field in batch[1:6]] == [(3, 1)] * 5


@pytest.mark.parametrize(("end", "done"), [({"done": True}, 1), ({"truncations": [True]}, 0)])
def test_n_step_stops_at_an_end_even_if_the_reset_frame_equals_the_final_one(end, done):
    rb = counter(n_step=3, gamma=0.5)
    add(rb, 1, 2, reward=1)
    add(rb, 2, 3, reward=2, **end)
    add(rb, 3, 4, reward=100)
    batch = rb.get([0])
    assert [field.item() for field in batch[2:6]] == [3, done, 1 + 0.5 * 2, 0.25]


def test_n_step_stops_at_a_jump_that_has_no_flag():
    rb = counter(n_step=2)
    add(rb, 1, 2, reward=1)
    add(rb, 7, 8, reward=100)
    assert rb.get([0]).rewards.item() == 1


def test_sampling_is_uniform():
    rb = counter(20, seed=0)
    for step in range(33):
        add(rb, step, step + 1, done=step % 7 < 2)
    values, counts = np.unique(rb.sample(20_000).observations, return_counts=True)
    assert values.tolist() == list(range(13, 33))
    assert ((counts - 1000) ** 2 / 1000).sum() < 43.8  # chi-square with 19 degrees, p = 0.001


def test_misuse_raises_and_changes_nothing():
    rb = counter()
    with pytest.raises(ValueError, match="empty"):
        rb.sample(1)
    add(rb, 1, 2)
    with pytest.raises(ValueError, match="shape"):
        rb.add([[2]], [[3, 3]], [0], [0], [False])
    with pytest.raises(ValueError, match="do not fit"):
        add(rb, 2, 0.5)
    for slot in (-1, 1):
        with pytest.raises(IndexError):
            rb.get([slot])
    assert len(rb) == 1 and rb.sample(1).next_observations.item() == 2


def test_memory_is_flat_over_laps_and_survives_a_file():
    rb, sizes = counter(500), []
    for step in range(2500):
        add(rb, step % 200, (step + 1) % 200, done=step % 50 == 49)
        if step % 500 == 499:
            sizes.append(rb.nbytes)
    assert max(sizes) < 1.05 * min(sizes)
    checkpoint.save("buffer.zip", rb.state_dict())
    loaded = counter(500)
    loaded.load_state_dict(checkpoint.load("buffer.zip"))
    assert loaded.get(range(500)).observations.equal(rb.get(range(500)).observations)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", *["fork"] * hasattr(os, "fork")])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_process_can_sample(method):
    rb, context = counter(100), multiprocessing.get_context(method)
    for step in range(80):
        add(rb, step, step + 1)
    rb.sample(4)
    child = context.Process(target=_sample_in_child, args=(rb,))
    child.start()
    child.join(120)
    assert child.exitcode == 0


def _sample_in_child(rb):
    batch = rb.sample(32)
    assert (batch.next_observations == batch.observations + 1).all()
