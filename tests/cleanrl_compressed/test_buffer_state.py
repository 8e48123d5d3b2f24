"""Every script's buffer saves a true snapshot, under keys that it names, and refuses a state that does not fit."""

import copy
import pickle
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import ddpg, dqn, interrupted_at, main, ppo, rainbow, refusal, rnnsac, small, train, weights

from rl_utils import checkpoint
from rl_utils.errors import UserError
from rl_utils.rows import NumberQueue, RowStore, row_store
from rl_utils.sweep._plan import import_script

KINDS = {
    "dqn": dqn.CompressedReplayBuffer,
    "rainbow": rainbow.CompressedReplayBuffer,
    "ppo": ppo.CompressedRolloutBuffer,
    "ddpg": ddpg.CompressedReplayBuffer,
    "rnnsac": rnnsac.CompressedSequenceBuffer,
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def make(kind, size=40, width=6, **options):
    observations = gym.spaces.Box(0, 255, (width,)) if kind in ("ddpg", "rnnsac") else space(width)
    if kind == "rnnsac":
        return KINDS[kind](size, observations, 2, seed=0, **{"sequence_length": 4, "burn_in": 2} | options)
    return KINDS[kind](size, observations, gym.spaces.Discrete(3), seed=0, **options)


def space(width):
    return gym.spaces.Box(0, 255, (2, width, width), np.uint8)


def fill(kind, rb, steps):
    shape = (1, 6) if kind in ("ddpg", "rnnsac") else (1, 2, 6, 6)
    for t in steps:
        obs, next_obs, done = np.full(shape, t % 256), np.full(shape, (t + 1) % 256), t % 7 == 6
        if kind == "ppo":
            if len(rb) == rb.capacity:
                rb.reset()
            rb.add(obs, [t % 3], [t], [done], [t], [-t])
        elif kind == "rnnsac":
            rb.add(obs, next_obs, [t % 3], [t], [done], [False], [[t, t]])
        else:
            rb.add(obs, next_obs, [t % 3], [t], [done])
    return rb


def drawn(kind, rb):
    if kind == "ppo":
        rb.compute_returns_and_advantage([0], [False])
    return [np.asarray(field).tobytes() for field in (next(rb.get()) if kind == "ppo" else rb.sample(99))]


@every_kind
@pytest.mark.parametrize("compression", ["none", "zstd-3"])
def test_a_state_is_the_buffer_as_it_was(kind, compression):
    rb = fill(kind, make(kind, compression=compression), range(61))
    saved = rb.state_dict()
    fill(kind, rb, range(61, 130))
    expected = drawn(kind, fill(kind, make(kind, compression=compression), range(66)))
    for other in (make(kind, compression=compression), rb):  # the second shows that loading left `saved` alone
        other.load_state_dict(saved)
        assert drawn(kind, fill(kind, other, range(61, 66))) == expected


@every_kind
def test_copies_and_pickles_go_on_alike(kind):
    rb = fill(kind, make(kind), range(61))
    others = copy.deepcopy(rb), pickle.loads(pickle.dumps(rb))
    expected = drawn(kind, fill(kind, rb, range(61, 70)))
    assert all(drawn(kind, fill(kind, other, range(61, 70))) == expected for other in others)


def test_a_state_shares_the_closed_clips():
    rb = fill("dqn", make("dqn"), range(30))
    first, second = (rb.state_dict()["_clips"]["clips"][0] for _ in range(2))
    assert first and first is second


@every_kind
def test_a_missing_or_unknown_key_is_refused(kind):
    saved, rb = fill(kind, make(kind), range(9)).state_dict(), make(kind)
    for key in saved:
        with pytest.raises(UserError, match=f"lacks '{key}'"):
            rb.load_state_dict({name: value for name, value in saved.items() if name != key})
    with pytest.raises(UserError, match="unknown key 'extra'"):
        rb.load_state_dict(saved | {"extra": 1})
    assert len(rb) == 0


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        *((kind, {"size": 41}, "capacity 40") for kind in KINDS),
        *((kind, {"width": 7}, "shape|features") for kind in KINDS),
        *((kind, {"n_envs": 2}, "n_envs|capacity") for kind in KINDS),
        *((kind, {"compression": "gzip1"}, "codec") for kind in KINDS),
        *((kind, {"gamma": 0.5}, "gamma 0.99") for kind in ("dqn", "rainbow", "ppo")),
        *((kind, {"n_step": 2}, "n_step") for kind in ("dqn", "rainbow")),
        ("rainbow", {"alpha": 0.7}, "alpha"),
        ("ppo", {"gae_lambda": 0.5}, "gae_lambda"),
        ("rnnsac", {"burn_in": 1}, "burn_in"),
    ],
)
def test_other_settings_are_refused_by_name(kind, change, named):
    rb = make(kind, **change)
    with pytest.raises(UserError, match=named):
        rb.load_state_dict(fill(kind, make(kind), range(9)).state_dict())
    assert len(rb) == 0


@every_kind
def test_a_checkpoint_grows_with_what_is_held(kind):
    checkpoint.save("state.zip", fill(kind, make(kind, size=10**7), range(60)).state_dict())
    assert Path("state.zip").stat().st_size < 20_000


@pytest.mark.slow
def test_a_renamed_attribute_resumes_and_a_renamed_key_is_refused(capsys):
    source = Path(ddpg.__file__).read_text()
    Path("attribute.py").write_text(source.replace("self._rewards", "self._payoffs"))
    Path("key.py").write_text(source.replace("_rewards", "_payoffs"))
    with interrupted_at(60):
        train(ddpg)
    assert "lacks '_payoffs'" in refusal(capsys, main, import_script(Path("key.py").resolve()), "--resume", "run")
    main(import_script(Path("attribute.py").resolve()), *small(ddpg), "--resume", "run")
    assert weights("run").equal(weights(train(ddpg, run_dir="whole")))


@pytest.mark.parametrize("kind", ["dqn", "rainbow", "ddpg", "rnnsac"])
def test_two_threads_sample_right_rows(kind):
    rb, right = fill(kind, make(kind, size=2000, compression="zstd-3"), range(1500)), []

    def sample():
        for _ in range(40):
            batch = rb.sample(32)
            first = batch.observations.flatten(1)[:, 0]
            step = batch.rewards[:, 0] if kind == "rnnsac" else batch.indices
            right.append(np.array_equal(first, np.asarray(step) % 256))

    threads = [threading.Thread(target=sample) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert right == [True] * 80


def test_a_ring_of_rows_and_a_store_of_blocks_share_their_saved_form():
    rows = np.random.default_rng(0).normal(size=(95, 512)).astype(np.float32)  # eight to a block
    ring, blocks, again = row_store(512, "none", capacity=20), RowStore(512, "none"), row_store(512, "none", 20)
    for end, row in enumerate(rows, start=1):
        ring.append(row)
        blocks.load_state_dict(ring.state_dict())
        again.load_state_dict(blocks.state_dict())
        held = np.arange(max(end - 20, 0), end)
        assert all(np.array_equal(store.read(held), rows[held]) for store in (ring, blocks, again))
    for number in (0, 95):
        with pytest.raises(IndexError):
            ring.read([number])


def test_the_number_queue_against_a_list():
    rng, queue, plain = np.random.default_rng(0), NumberQueue(), []
    for number in np.cumsum(rng.integers(1, 4, 300)):
        wanted = rng.integers(number - 70, number + 5, 20)
        pairs = [(i, plain.index(value)) for i, value in enumerate(wanted) if value in plain]
        assert list(zip(*queue.find(wanted), strict=True)) == pairs
        queue.append(number)
        queue.drop_below(number - 60)
        plain = [value for value in (*plain, number) if value >= number - 60]
    assert np.asarray(queue).tolist() == plain and queue.nbytes < 8 * 60
