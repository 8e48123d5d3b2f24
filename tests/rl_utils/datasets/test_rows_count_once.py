"""A dataset holds the steps that were taken, each once, and a run goes on only with the data that it began with."""

import os
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from dataset_helpers import assert_same, whole
from helpers import DATA, PONG, cql, dqn, interrupted_at, main, rainbow, train

from rl_utils import checkpoint, datasets
from rl_utils.datasets.__main__ import _main
from rl_utils.errors import UserError


def steps(seed, count=40, side=12):
    frames = np.random.default_rng(seed).integers(256, size=(count + 4, side, side), dtype=np.uint8)
    stacks, numbers = np.stack([frames[step : step + 4] for step in range(count + 1)]), np.arange(count)
    return [stacks[:-1].copy(), numbers % 6, np.ones(count), stacks[1:].copy(), numbers % 10 == 9, numbers < 0]


def write(path, *parts, **options):
    Path(path).unlink(missing_ok=True)
    with datasets.Writer(path, datasets.Origin(env_id=PONG), **options) as writer:
        for part in parts:
            writer.add(*part)


def convert(source, target):
    _main(["convert", source, target])


@pytest.mark.parametrize("script", [dqn, rainbow])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_a_buffer_gives_the_steps_that_were_taken(script, n_envs):
    taken = [steps(env, 300) for env in range(n_envs)]
    for env in taken:
        env[5][4::10] = True
    space = gym.spaces.Box(0, 255, (4, 12, 12), np.uint8)
    rb = script.CompressedReplayBuffer(280 * n_envs, space, gym.spaces.Discrete(6), n_envs=n_envs, n_step=3)
    for step in range(297):
        obs, actions, rewards, next_obs, ended, cut = ([env[field][step] for env in taken] for field in range(6))
        rb.add(obs, next_obs, actions, rewards, ended, truncations=cut)
    write("steps.clips", *rb.steps())
    assert_same(whole("steps.clips")[:6], (np.concatenate([env[f][17:297] for env in taken]) for f in range(6)))

    batch = rb.sample(32)
    with pytest.raises(UserError, match=r"not single steps.*rb.steps\(\)"):
        write("joined.clips", (batch.observations, batch.actions, batch.rewards, batch.next_observations, batch.dones))
    assert os.listdir() == ["steps.clips"]


@pytest.mark.parametrize("rows_at_once", [1, 30])
@pytest.mark.parametrize("n_step", [2, 4, 9])
def test_n_step_rows_are_refused_even_if_their_stacks_do_not_overlap(n_step, rows_at_once):
    obs, actions, rewards, _, _, no_ends = steps(0)
    joined = obs[:30], actions[:30], rewards[:30], obs[n_step:][:30], no_ends[:30]
    with pytest.raises(UserError, match="not single steps"):
        write("a.clips", *([field[row:][:rows_at_once] for field in joined] for row in range(0, 30, rows_at_once)))


def test_the_second_writer_of_a_name_is_refused_and_spoils_nothing():
    with datasets.Writer("mine.clips") as first:
        first.add(*steps(1))
        with pytest.raises(UserError, match="another job"):
            write("mine.clips", steps(2))
    assert_same(whole("mine.clips")[:6], steps(1))
    assert os.listdir() == ["mine.clips"]


@pytest.mark.parametrize("name", ["a.clips", "z.clips"])
@pytest.mark.parametrize("way", ["converted", "written", "some", "grown"])
def test_shards_beside_their_copy_count_once(name, way, capsys):
    shards = [steps(seed, 300) for seed in range(3)]
    for seed, shard in enumerate(shards[: 2 if way == "some" else 3]):
        write(f"data/shard{seed}.clips", [field[:100] for field in shard] if (way, seed) == ("grown", 2) else shard)
    if way == "written":
        write(f"data/{name}", *shards)
    else:
        convert("data", f"data/{name}")
    write("data/shard2.clips", shards[2])
    found = whole("data").observations
    assert sorted(map(bytes, found)) == sorted(bytes(obs) for shard in shards for obs in shard[0])
    assert "left out" in capsys.readouterr().err
    assert sum(map(len, datasets.read_all(sorted(Path("data").iterdir())))) == 900


def test_two_copies_that_share_only_some_shards_are_refused():
    for folder, seeds in {"one": (1, 2), "other": (2, 3)}.items():
        for seed in seeds:
            write(f"{folder}/{seed}.clips", steps(seed))
        convert(folder, f"both/{folder}.clips")
    with pytest.raises(UserError, match="40 rows in common"):
        datasets.read("both")


@pytest.mark.parametrize("compression", ["zstd-3", "tiles"])
@pytest.mark.parametrize("field", range(6))
def test_the_checksums_cover_every_field(field, compression):
    def opened(rows, **options):
        write("data.clips", rows, **options)
        return datasets.PackedSet([datasets.read("data.clips")], compression)

    rows = steps(0)
    rows[4][36:38] = True  # Between two ends, a stack may change alone.
    saved = opened(rows).state_dict()
    opened(rows, compression="gzip1").load_state_dict(saved)
    rows[field][37] = rows[field][37] == 0
    with pytest.raises(UserError, match="not the data"):
        opened(rows).load_state_dict(saved)


@pytest.mark.parametrize("fraction", [1, 0.95])
@pytest.mark.parametrize(("then", "now"), [("auto", "auto"), ("auto", "tiles"), ("tiles", "auto")])
@pytest.mark.parametrize("field", range(6))
def test_a_change_is_noticed_whether_the_file_is_loaded_or_read_in_place(field, then, now, fraction):
    def opened(compression, fraction=fraction):
        write("data.clips", rows)
        return datasets.PackedSet([datasets.read("data.clips")], compression, fraction)

    rows = steps(0)
    rows[4][36:38] = True
    saved = opened(then).state_dict()
    opened(now).load_state_dict(saved)
    with pytest.raises(UserError, match="not the data"):
        opened(now, fraction=0.9).load_state_dict(saved)
    rows[field][37] = rows[field][37] == 0
    with pytest.raises(UserError, match="not the data"):
        opened(now).load_state_dict(saved)


def test_a_share_of_a_file_is_never_taken_on_trust_in_another_coding():
    rows = steps(0)
    write("data.clips", rows)
    saved = datasets.PackedSet([datasets.read("data.clips")], "zstd-3", 0.5).state_dict()
    rows[2][3] = 7
    write("data.clips", rows, compression="gzip1")
    with pytest.raises(UserError, match="not the data"):
        datasets.PackedSet([datasets.read("data.clips")], "zstd-3", 0.5).load_state_dict(saved)


# What release 3460355 saved for this file, by the fraction.
STORED = {
    1: [{"sample": 752475061, "numbers": 1484949150, "blocks": 393608301}],
    0.5: [{"sample": 1246170037, "numbers": 3546639331, "blocks": 393608301}],
}


@pytest.mark.parametrize("compression", ["auto", "tiles"])
@pytest.mark.parametrize("fraction", STORED)
def test_the_checksums_that_a_release_saved_still_tell_the_data(fraction, compression):
    convert(str(DATA / "formats/v4/pong.clips"), "converted.clips")
    for path in (DATA / "formats/v4/pong.clips", "converted.clips"):
        datasets.PackedSet([datasets.read(path)], compression, fraction).load_state_dict(STORED[fraction])
        with pytest.raises(UserError, match="not the data"):
            datasets.PackedSet([datasets.read(path)], compression, 0.7).load_state_dict(STORED[fraction])


@pytest.mark.slow
def test_a_stored_run_that_counted_its_shards_twice_goes_on(monkeypatch, capsys):
    for seed in (1, 2):
        write(f"data/{seed}.clips", steps(seed, side=84))
    convert("data", "data/all.clips")
    with monkeypatch.context() as patch, interrupted_at(4):
        patch.setattr(datasets._clips.repeats, "find_repeats", lambda parts: {})
        patch.setattr(datasets.PackedSet, "state_dict", lambda rows: [part.fingerprint for part in rows.parts])
        train(cql, "--dataset", "data", "--holdout-fraction", 0.5)
    saved = checkpoint.load("run/checkpoint.zip")
    del saved["state"]["script"]["buffer"]["version"]  # Release 0.3 wrote none.
    checkpoint.save("run/checkpoint.zip", saved)
    shutil.copytree("run", "other")
    main(cql, "--resume", "run")
    assert "counted twice" in capsys.readouterr().err and checkpoint.load("run/checkpoint.zip")["step"] == 8
    with pytest.raises(SystemExit):
        main(cql, "--resume", "other", "--dataset", "data/1.clips")
