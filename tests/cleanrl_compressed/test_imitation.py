import json
import os
import shutil
from pathlib import Path
from unittest import mock

import fake_device
import gymnasium as gym
import numpy as np
import pytest
import torch
from dataset_helpers import assert_chained, minari_copy, whole
from helpers import DATA, PONG, PONG_DATA, cql, dqn, il, interrupted_at, main, refusal, scalars, spaces, train, weights
from torch import nn

from rl_utils import datasets
from rl_utils.datasets._clips.convert import convert
from rl_utils.errors import UserError
from rl_utils.models import load_model

SAMPLES = DATA / "datasets"
SOURCES = [PONG_DATA, SAMPLES / "dopamine/dqn_replay_logs", SAMPLES / "rl_unplugged/full_shard"]
QUICK = "--epochs", 1, "--updates-per-epoch", 4, "--batch-size", 4, "--eval-episodes", 0


def rows_drawn(data, count):
    if isinstance(data, cql.CompressedDataset):
        return data.sample(count).indices
    with mock.patch.object(il.CompressedDataset, "get_pairs", lambda _, rows: rows):
        return data.sample_pairs(count)


def network(path=None):
    env = il.make_env(PONG)
    q_network = il.QNetwork(spaces(env.observation_space, env.action_space))
    return load_model(q_network, path) if path else q_network


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["none", "zstd-3", "tiles", "residuals", "auto"])
def test_samples_are_the_rows_of_the_files(compression):
    rows = datasets.Chunk._make(map(np.concatenate, zip(*map(whole, SOURCES), strict=True)))
    data = cql.CompressedDataset(list(map(datasets.read, SOURCES)), compression=compression, gamma=0.5, seed=0)
    batch = data.sample(1000)
    expected = rows.observations, rows.actions, rows.next_observations, rows.terminations, rows.rewards
    for field, want in zip(batch, expected, strict=False):
        assert np.array_equal(field.squeeze(1), want[batch.indices])
    assert (rows.has_next | rows.terminations)[batch.indices].all() and (batch.discounts == 0.5).all()
    assert len(data) == len(rows.actions) and np.histogram(batch.indices, 4)[0].min() > 200

    rb = dqn.CompressedReplayBuffer(1, (env := il.make_env(PONG)).observation_space, env.action_space)
    rb.add(rows.observations[:1], rows.observations[:1], [0], [0], [0])
    assert [(f.shape, f.dtype) for f in data.sample(3)] == [(f.shape, f.dtype) for f in rb.sample(3)]


@pytest.mark.parametrize("script", [il, cql])
def test_whole_episodes_are_held_out_and_never_trained_on(script):
    data = script.CompressedDataset([datasets.read(SOURCES[1])], holdout_fraction=0.25, seed=0)
    episodes = np.cumsum(whole(SOURCES[1]).episode_starts)
    held_out = set(episodes[data.held_out_rows])
    assert len(held_out) == 2
    assert np.isin(episodes, list(held_out)).sum() == len(data.held_out_rows)
    assert set(episodes[rows_drawn(data, 500)]) == set(episodes) - held_out


def test_loss_and_gradients_worked_out_in_numpy():
    q_network, (obs, actions) = network(), il.CompressedDataset([datasets.read(PONG_DATA)], seed=0).sample_pairs(16)
    loss = il.cloning_loss(q_network, obs, actions)
    loss.backward()
    head = q_network.network[-1]
    features = q_network.network[:-1](obs / 255).detach().numpy().astype(float)
    scores = np.exp(features @ head.weight.detach().numpy().T + head.bias.detach().numpy())
    probs = scores / scores.sum(axis=1, keepdims=True)
    assert loss.item() == pytest.approx(-np.log(probs[np.arange(16), actions]).mean(), rel=1e-5)
    errors = (probs - np.eye(6)[actions]) / 16
    np.testing.assert_allclose(head.weight.grad, errors.T @ features, atol=1e-6)
    np.testing.assert_allclose(head.bias.grad, errors.sum(axis=0), atol=1e-6)


def naive_cloning(rows, seed, updates, batch_size, learning_rate, holdout, initial=None):
    """Behaviour cloning on plain arrays, with a plain network. Returns its weights, losses and accuracies."""
    torch.manual_seed(seed)
    layers = [nn.Conv2d(rows.observations.shape[1], 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
    layers += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6)]
    policy = nn.Sequential(*layers)
    if initial is not None:
        nn.utils.vector_to_parameters(initial.clone(), policy.parameters())
    optimizer = torch.optim.Adam(policy.parameters(), learning_rate)
    obs, actions = torch.from_numpy(rows.observations) / 255, torch.from_numpy(rows.actions)

    rng, episodes = np.random.default_rng(seed), np.cumsum(rows.episode_starts) - 1
    held_out = (rng.permutation(episodes[-1] + 1) < np.ceil(holdout * (episodes[-1] + 1)))[episodes]
    rng.permutation(held_out.sum())
    losses, accuracies = [], []
    for _ in range(updates):
        batch = rng.integers(len(obs), size=batch_size)
        while held_out[batch].any():
            batch[held_out[batch]] = rng.integers(len(obs), size=held_out[batch].sum())
        loss = -policy(obs[batch]).log_softmax(dim=1)[range(batch_size), actions[batch]].mean()
        policy.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        accuracies.append((policy(obs[held_out]).argmax(dim=1) == actions[held_out]).float().mean().item())
    return nn.utils.parameters_to_vector(policy.parameters()).detach(), losses, accuracies


@pytest.mark.slow
@pytest.mark.parametrize(("frame_stack", "fraction", "fine_tunes"), [(4, 1, False), (2, 0.5, True)])
def test_train_equals_a_naive_loop(frame_stack, fraction, fine_tunes):
    paths = PONG_DATA, SAMPLES / "minari/v0.5.4_stacked"
    parts = [whole(path) for path in paths]
    parts = [[field[: int(len(field) * fraction)] for field in part] for part in parts]
    rows = datasets.Chunk._make(map(np.concatenate, zip(*parts, strict=True)))
    rows = rows._replace(observations=rows.observations[:, -frame_stack:])
    assert len(set(rows.actions)) == 6 and len({obs.tobytes() for obs in rows.observations}) > 100

    flags = ["--dataset", *paths, "--dataset-fraction", fraction, "--holdout-fraction", 0.3, "--seed", 3]
    flags += ["--total-timesteps", 5, "--updates-per-epoch", 2, "--batch-size", 6, "--learning-rate", 3e-4]
    initial = None
    if fine_tunes:
        initial = weights(train(il, "--frame-stack", frame_stack, "--total-timesteps", 1, run_dir="first"))
        flags += ["--init-model", "first", "--frame-stack", frame_stack]
    run = train(il, *flags)
    expected, losses, accuracies = naive_cloning(rows, 3, 5, 6, 3e-4, 0.3, initial)

    # Adam turns rounding in a gradient near zero into a whole step, so a few weights may differ.
    assert (weights(run) - expected).abs().gt(1e-5).float().mean() < 1e-3
    assert scalars(run, "losses/loss") == [(5, pytest.approx(np.mean(losses), rel=1e-4))]
    after_epochs = np.mean([accuracies[step - 1] for step in (2, 4, 5)])
    assert scalars(run, "charts/held_out_accuracy") == [(5, pytest.approx(after_epochs))]


@pytest.mark.slow
def test_accuracy_is_measured_after_each_epoch_on_the_held_out_rows(monkeypatch):
    data = il.CompressedDataset(list(map(datasets.read, SOURCES)), holdout_fraction=0.9, seed=0)
    rows = datasets.Chunk._make(map(np.concatenate, zip(*map(whole, SOURCES), strict=True)))

    def guess(obs):
        return torch.eye(6)[obs.sum(dim=(1, 2, 3)) % 6]

    hits = guess(torch.from_numpy(rows.observations)).argmax(dim=1).numpy() == rows.actions
    assert len(data.held_out_rows) > 256
    assert il.held_out_accuracy(guess, data) == pytest.approx(hits[data.held_out_rows].mean())

    events, loss = [], il.cloning_loss
    monkeypatch.setattr(il, "cloning_loss", lambda *batch: events.append("u") or loss(*batch))
    monkeypatch.setattr(il, "held_out_accuracy", lambda *_: events.append("A") or 0.0)
    monkeypatch.setattr(il.Games, "roll_out", lambda *_: events.append("E") or [0.0])
    train(il, "--updates-per-epoch", 3, "--eval-episodes", 1)
    assert "".join(events) == "uuuAEuuuAEuuAE"


@pytest.mark.slow
def test_tiles_give_the_weights_of_no_compression_across_a_resume():
    flags = "--dataset", *SOURCES, "--frame-stack", 3
    with interrupted_at(3):
        train(il, *flags, "--compression", "tiles")
    tiles = train(il, *flags, "--compression", "tiles")
    assert weights(tiles).equal(weights(train(il, *flags, "--compression", "none", run_dir="none")))


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["zstd-3", "tiles"])
@fake_device.isolated
def test_an_update_does_not_wait_for_the_device(compression):
    def traffic(updates):
        flags = "--dataset", PONG_DATA, SOURCES[2], "--compression", compression, "--total-timesteps", updates
        with fake_device.counting() as counted:
            train(il, *flags, "--device", "fake", run_dir=str(updates))
        return counted

    short, long = traffic(2), traffic(6)
    assert long.waits == short.waits
    sent = (long.bytes_sent - short.bytes_sent) / 4
    assert sent < 2000 if compression == "tiles" else (long.copies - short.copies) == 2 * 4


def test_a_saved_state_restores_the_draws_and_the_split_or_is_refused(capsys):
    def dataset(*paths, **options):
        return il.CompressedDataset(list(map(datasets.read, paths)), **{"holdout_fraction": 0.3, **options})

    data, other = dataset(SOURCES[1], seed=0), dataset(SOURCES[1], seed=1, compression="tiles")
    saved = data.state_dict()
    expected = rows_drawn(data, 200)
    assert set(other.held_out_rows) != set(data.held_out_rows)
    other.load_state_dict(saved)
    assert np.array_equal(rows_drawn(other, 200), expected)
    assert np.array_equal(other.held_out_rows, data.held_out_rows)

    for target, state, cause in [
        (dataset(PONG_DATA), saved, "not the data that this run began with"),
        (dataset(SOURCES[1], holdout_fraction=0.1), saved, "holdout_fraction"),
        (data, saved | {"extra": 1}, "unknown key 'extra'"),
        (data, {key: saved[key] for key in saved.keys() - {"rng"}}, "lacks 'rng'"),
    ]:
        with pytest.raises(UserError, match=cause):
            target.load_state_dict(state)

    content = [checksums["sample"] for checksums in saved["rows"]]
    data.load_state_dict({"rng": saved["rng"], "content": 2 * content})  # as version 1 saved a glob
    assert np.array_equal(rows_drawn(data, 200), expected) and "counted twice" in capsys.readouterr().err


@pytest.mark.slow
def test_data_that_is_named_twice_trains_as_if_named_once():
    once = train(il, "--dataset", SOURCES[1], run_dir="once")
    assert weights(train(il, "--dataset", *sorted(SOURCES[1].glob("*.gz")))).equal(weights(once))


def played_env(monkeypatch, model):
    made = []
    monkeypatch.setattr(il.Games, "play", lambda games, policy: made.append(games._workers.local[0]) or [0.0])
    main(il, "--evaluate", model, "--eval-episodes", 1)
    return made[0]


@pytest.mark.slow
def test_the_clone_plays_in_minaris_env_or_is_told_what_differs(monkeypatch, capsys):
    options = {"frameskip": 1, "mode": 1, "difficulty": 2, "full_action_space": True}
    recorded = gym.wrappers.AtariPreprocessing(gym.make("ALE/Pong-v5", **options), noop_max=7)
    data = minari_copy("data", env=recorded, action_space='{"n": 18}')
    main(il, "--dataset", data, *QUICK, "--run-dir", "run")
    assert "warning: the data's env had noop_max=7, and the policy's env does not" in capsys.readouterr().err
    env = played_env(monkeypatch, "run")
    assert options.items() <= env.unwrapped.spec.kwargs.items() and env.action_space.n == 18
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25

    assert "has no mode 9: choose from 0, 1" in refusal(capsys, main, il, "--dataset", data, "--mode", 9)
    data = minari_copy("fast", env=gym.wrappers.AtariPreprocessing(gym.make(PONG), frame_skip=2))
    assert "at 2 frames a step" in refusal(capsys, main, il, "--dataset", data)


@pytest.mark.slow
def test_an_expert_plays_with_its_own_settings_and_the_clone_inherits_them(monkeypatch):
    expert = train(dqn, "--env-id", PONG, "--cleanrl-frames", "--frame-stack", 2, "--total-timesteps", 1, run_dir="dqn")
    main(il, "--expert", expert, "--expert-steps", 20, "--save-dataset", "a.clips", *QUICK, "--run-dir", "clone")
    origin = datasets.read("a.clips").origin
    assert (origin.frames, origin.frame_stack, origin.episodic_life) == ("cleanrl", 2, False)

    # The clone's saved flags name a.clips, which must not start another recording.
    monkeypatch.setitem(il.Games.__init__.__kwdefaults__, "max_steps", 3)
    main(il, "--evaluate", "clone", "--eval-episodes", 1)
    main(il, "--evaluate", "clone", "--eval-episodes", 1, "--save-dataset", "b.clips", "--dataset-steps", 7)
    main(il, "--dataset", "b.clips", *QUICK, "--run-dir", "second")
    env = played_env(monkeypatch, "second")
    assert len(datasets.read("b.clips")) == 7
    assert "CleanRLFrames" in str(env) and env.observation_space.shape == (2, 84, 84)


@pytest.mark.slow
def test_an_sb3_expert_plays_on_sb3s_frames():
    from stable_baselines3 import DQN

    theirs = DQN("CnnPolicy", il.make_env(PONG), buffer_size=1, seed=0)
    theirs.save("sb3.zip")
    flags = "--expert-steps", 12, "--expert-epsilon", 0, "--save-dataset", "a.clips", "--epochs", 0
    main(il, "--expert", "sb3.zip", "--env-id", PONG, *flags)
    rows = whole("a.clips")
    assert datasets.read("a.clips").origin.frames == "sb3" and not rows.observations[0, :3].any()
    assert np.array_equal(rows.actions, theirs.predict(rows.observations, deterministic=True)[0])


@pytest.mark.slow
def test_a_recording_with_only_the_settings_of_version_1_is_reused(capsys):
    origin = datasets.Origin(PONG, 6, None, "reset", True, 4, False, recipe="one")
    convert(datasets.read(PONG_DATA), Path("a.clips"), origin)
    datasets.record_policy(il.make_env, PONG, None, 5, "a.clips", recipe="one")
    assert "is reused" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "flags", "expected"),
    [
        ("minari/v0.5.2_rgb_raw", [], ("ALE/Pong-v5", 0, "reset", False)),
        ("dopamine/v4.0.9_wrapped", ["--env-id", PONG], (PONG, 0.25, "zero", True)),
    ],
)
def test_evaluation_uses_the_preprocessing_of_the_data(sample, flags, expected, monkeypatch):
    main(il, "--dataset", SAMPLES / sample, *flags, *QUICK, "--run-dir", "run")
    env = played_env(monkeypatch, "run")
    padding = "reset" if env.reset(seed=0)[0][0].any() else "zero"
    sticky = env.unwrapped.ale.getFloat("repeat_action_probability")
    assert (env.unwrapped.spec.id, sticky, padding, "AtariPreprocessing" in str(env)) == expected


@pytest.mark.slow
def test_unpooled_frames_are_made_as_the_reader_makes_them():
    env = il.make_env("ALE/Pong-v5", max_pooled=False)
    env.reset(seed=0)
    backgrounds = env.step(0)[0][-1, 14:16], whole(SAMPLES / "minari/v0.5.2_rgb_raw").observations[5, -1, 14:16]
    assert np.median(backgrounds[0]) == np.median(backgrounds[1])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([PONG_DATA], "give --env-id"),
        ([PONG_DATA, "--env-id", "BreakoutNoFrameskip-v4"], "actions from 0 to 5, but the env's go from 0 to 3"),
        ([SAMPLES / "minari/v0.5.4_stacked", "--env-id", "ALE/Qbert-v5"], f"env_id: ALE/Qbert-v5 and {PONG}"),
        ([SAMPLES / "minari/v0.5.4_stacked", SAMPLES / "minari/v0.5.2_rgb_raw"], "disagree about max_pooled"),
        ([PONG_DATA, "missing", "--env-id", PONG], "there is no file"),
        ([PONG_DATA, "--env-id", PONG, "--init-model", "missing"], "is not a model file"),
    ],
)
def test_mismatches_are_refused_before_training(flags, cause, capsys):
    assert cause in refusal(capsys, main, il, "--dataset", *flags)
    assert os.listdir() == []


@pytest.mark.slow
def test_record_then_clone(capsys):
    expert = train(dqn, "--env-id", PONG, "--sticky-actions", 0.1, run_dir="expert")
    recording = "--expert", expert, "--expert-steps", 201, "--num-envs", 2, "--save-dataset", "data/pong.clips"
    main(il, *recording, "--epochs", 0)
    assert not Path("runs").exists()
    rows, origin = whole("data/pong.clips"), datasets.read("data/pong.clips").origin
    assert (len(rows.actions), origin.env_id, origin.sticky_actions, origin.padding) == (201, PONG, 0.1, "reset")
    assert np.flatnonzero(rows.episode_starts).tolist() == [0, 101] and rows.rewards.min() == -1
    assert_chained(rows)
    greedy = network(expert / "dqn_atari_compressed.cleanrl_model")(torch.from_numpy(rows.observations)).argmax(dim=1)
    assert (greedy.numpy() == rows.actions).mean() == pytest.approx(0.8 + 0.2 / 6, abs=0.07)

    main(il, "--dataset", "data", *QUICK, "--run-dir", "from-file")
    assert json.loads(Path("from-file/args.json").read_text())["env_id"] == PONG
    assert "already exists" in refusal(capsys, main, il, *recording, "--expert-epsilon", 0.5)
    Path("data/pong.clips").unlink()
    with interrupted_at(2):
        main(il, *recording, *QUICK, "--run-dir", "in-one-go")
    main(il, *recording, *QUICK, "--run-dir", "in-one-go")
    assert weights("in-one-go").equal(weights("from-file"))


@pytest.mark.slow
def test_init_model_brings_its_frame_stack_and_is_not_loaded_again_on_resume():
    first = train(il, "--frame-stack", 2, run_dir="first")
    expected = weights(train(il, "--init-model", first, run_dir="straight"))
    with interrupted_at(3):
        train(il, "--init-model", first)
    shutil.rmtree(first)
    assert weights(train(il, "--init-model", first)).equal(expected)
