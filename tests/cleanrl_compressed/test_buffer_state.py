"""Every script's buffer saves a true snapshot, of all its attributes, and refuses a state that does not fit."""

import copy
import gzip
import pickle
import re
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import DATA, ROOT, SCRIPTS, ddpg, dqn, interrupted_at, main, refusal, train
from torch.utils._pytree import tree_leaves

from rl_utils import checkpoint
from rl_utils.errors import UserError
from rl_utils.rows import NumberQueue, RowStore, row_store
from rl_utils.sweep.planning import import_script

KINDS = {
    name: kind
    for name, script in SCRIPTS.items()
    for key, kind in vars(script).items()
    if key.startswith("Compressed") and hasattr(kind, "add")
}
VECTOR = gym.spaces.Box(0, 255, (6,))
every_kind = pytest.mark.parametrize("kind", KINDS)


def make(kind, size=40, width=6, seed=0, **options):
    observations = gym.spaces.Box(0, 255, (width,)) if kind in ("ddpg", "rnnsac") else space(width)
    if kind == "rnnsac":
        return KINDS[kind](size, observations, 2, seed=seed, **{"sequence_length": 4, "burn_in": 2} | options)
    if kind == "rlpd":
        observations = gym.spaces.Dict(camera=space(width + 2), joints=gym.spaces.Box(0, 255, (6,)))
    if kind == "anyppo":
        observations = gym.spaces.Dict(camera=gym.spaces.Box(0, 255, (1, 2, width, width), np.uint8), joints=VECTOR)
    return KINDS[kind](size, observations, gym.spaces.Discrete(3), seed=seed, **options)


def space(width):
    return gym.spaces.Box(0, 255, (2, width, width), np.uint8)


def fill(kind, rb, steps):
    shape = (1, 6) if kind in ("ddpg", "rnnsac") else (1, 2, 6, 6)
    for t in steps:
        obs, next_obs, done = np.full(shape, t % 256), np.full(shape, (t + 1) % 256), t % 7 == 6
        if kind == "rlpd":
            obs, next_obs = ({"camera": np.full((1, 2, 8, 8), k % 256), "joints": [[k] * 6]} for k in (t, t + 1))
        if kind in ("ppo", "anyppo") and len(rb) == rb.capacity:
            rb.reset()
        if kind == "anyppo":
            rb.add({"camera": obs[None], "joints": [[t] * 6]}, [t % 3], [t], [done], [-t])
        elif kind == "ppo":
            rb.add(obs, [t % 3], [t], [done], [t], [-t])
        elif kind == "rnnsac":
            rb.add(obs, next_obs, [t % 3], [t], [done], [False], [[t, t]])
        else:
            rb.add(obs, next_obs, [t % 3], [t], [done])
    return rb


def drawn(kind, rb):
    if kind == "anyppo":
        return [np.asarray(field).tobytes() for field in tree_leaves(rb.get(next(rb.minibatches(1))))]
    if kind == "ppo":
        rb.compute_returns_and_advantage([0], [False])
    fields = tree_leaves(next(rb.get()) if kind == "ppo" else rb.sample(99))
    return [np.asarray(field).tobytes() for field in fields]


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


@every_kind
def test_with_no_seed_a_buffer_follows_numpys(kind):
    def draws(seed):
        np.random.seed(seed)
        return drawn(kind, fill(kind, make(kind, seed=None), range(40)))

    assert draws(1) == draws(1) != draws(2)


@every_kind
def test_the_keys_of_a_state_are_those_that_the_manual_states(kind):
    lines = (ROOT / "docs/formats.md").read_text(encoding="utf-8").splitlines()
    (row,) = (line for line in lines if line.startswith(f"| {SCRIPTS[kind].Args.algorithm} | `"))
    assert {key.partition("/")[0] for key in make(kind).state_dict()} == {"version", *re.findall(r"`(\w+)`", row)}


@every_kind
def test_a_missing_or_unknown_key_is_refused(kind):
    saved, rb = fill(kind, make(kind), range(9)).state_dict(), make(kind)
    for key in saved.keys() - {"version"}:
        with pytest.raises(UserError, match="lacks 'observations" if key == "pictures" else f"lacks '{key}'"):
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
        *((kind, {"compression": "gzip1"}, "codec") for kind in ("ddpg", "rnnsac")),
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
def test_a_renamed_attribute_is_refused_by_name(capsys):
    Path("renamed.py").write_text(Path(ddpg.__file__).read_text().replace("self.rewards", "self.payoffs"))
    with interrupted_at(60):
        train(ddpg)
    message = refusal(capsys, main, import_script(Path("renamed.py").resolve()), "--resume", "run")
    assert "lacks 'payoffs' and has an unknown key 'rewards'" in message


class WithBonuses(dqn.CompressedReplayBuffer):
    def __init__(self):
        super().__init__(40, space(6), gym.spaces.Discrete(3))
        self._bonuses, self.visits, self.scale = np.zeros(40, np.float32), {}, torch.zeros(2)


def test_whatever_a_user_adds_is_saved_or_named(capsys):
    first, second = fill("dqn", WithBonuses(), range(9)), WithBonuses()
    first._bonuses[[3, 30]] = 7  # One of these lies beyond the rows in use.
    first.visits["a"], first.made_later, first.lock = [1], np.arange(3), threading.Lock()
    first.scale += 2
    second._bonuses[35], second.visits["stale"] = 1, 0
    checkpoint.save("state.zip", first.state_dict())
    second.load_state_dict(checkpoint.load("state.zip"))
    assert np.array_equal(second._bonuses, first._bonuses) and second.visits == {"a": [1]}
    assert second.scale.tolist() == [2, 2] and second.made_later.tolist() == [0, 1, 2] and len(second) == 9
    assert capsys.readouterr().err.startswith("warning: the buffer's lock cannot be saved")


def test_a_subclass_opens_a_state_from_before_its_column_was_saved(capsys):
    rb = WithBonuses()
    rb.load_state_dict(fill("dqn", make("dqn"), range(9)).state_dict())
    assert len(rb) == 9 and "has no bonuses" in capsys.readouterr().err


@pytest.mark.skipif(np.__version__.startswith("1."), reason="NumPy 1 cannot unpickle NumPy 2's random generators")
@pytest.mark.parametrize("kind", ["dqn", "rainbow", "ppo", "ddpg", "rnnsac"])
@pytest.mark.parametrize("file", ["buffers_v2.pkl.gz", "buffers_v3.pkl.gz", "buffers_v4.pkl.gz"])
def test_a_buffer_that_a_release_pickled_goes_on(kind, file):
    old = pickle.loads(gzip.decompress((DATA / "formats" / file).read_bytes()))[kind]
    loaded, expected = make(kind), drawn(kind, fill(kind, make(kind), range(70)))
    loaded.load_state_dict(old.state_dict())
    assert all(drawn(kind, fill(kind, rb, range(61, 70))) == expected for rb in (old, loaded))


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if hasattr(kind, "sample")])
def test_two_threads_sample_right_rows(kind):
    rb, right = fill(kind, make(kind, size=2000, compression="zstd-3"), range(1500)), []

    def sample():
        for _ in range(40):
            batch = rb.sample(32)
            first = tree_leaves(batch.observations)[0].flatten(1)[:, 0]
            step = batch.rewards[:, 0] if kind in ("rnnsac", "rlpd") else batch.indices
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
