import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from dataset_helpers import assert_chained, edited_hdf5, whole
from helpers import DATA, PONG, PONG_DATA, dqn, il, interrupted_at, main, refusal, scalars, spaces, train, weights

from rl_utils import datasets
from rl_utils.models import load_model

SAMPLES = DATA / "datasets"
SOURCES = [PONG_DATA, SAMPLES / "dopamine/dqn_replay_logs", SAMPLES / "rl_unplugged/full_shard"]
QUICK = "--epochs", 1, "--updates-per-epoch", 4, "--batch-size", 4, "--eval-episodes", 0


def network(path=None):
    env = il.make_env(PONG)
    q_network = il.QNetwork(spaces(env.observation_space, env.action_space))
    return load_model(q_network, path) if path else q_network


@pytest.mark.parametrize("compression", ["none", "zstd-3"])
def test_samples_are_the_rows_of_the_files(compression):
    rows = datasets.Slab._make(map(np.concatenate, zip(*map(whole, SOURCES), strict=True)))
    data = il.CompressedDataset(list(map(datasets.read, SOURCES)), compression=compression, gamma=0.5, seed=0)
    batch = data.sample(1000)
    expected = rows.observations, rows.actions, rows.next_observations, rows.terminations, rows.rewards
    for field, want in zip(batch, expected, strict=False):
        assert np.array_equal(field.squeeze(1), want[batch.indices])
    assert (rows.has_next | rows.terminations)[batch.indices].all() and (batch.discounts == 0.5).all()
    assert len(data) == len(rows.actions) and np.histogram(batch.indices, 4)[0].min() > 200

    rb = dqn.CompressedReplayBuffer(1, (env := il.make_env(PONG)).observation_space, env.action_space)
    rb.add(rows.observations[:1], rows.observations[:1], [0], [0], [0])
    assert [(f.shape, f.dtype) for f in data.sample(3)] == [(f.shape, f.dtype) for f in rb.sample(3)]


def test_whole_episodes_are_held_out_and_never_trained_on():
    data = il.CompressedDataset([datasets.read(SOURCES[1])], holdout_fraction=0.25, seed=0)
    episodes = np.cumsum(whole(SOURCES[1]).episode_starts)
    held_out = set(episodes[data.held_out_rows])
    assert len(held_out) == 2 and np.isin(episodes, list(held_out)).sum() == len(data.held_out_rows)
    assert set(episodes[data.sample(500).indices]) == set(episodes) - held_out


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


def test_it_learns_and_logs_held_out_accuracy():
    path = edited_hdf5(PONG_DATA, act=lambda actions: 0 * actions + 3)
    run = train(il, "--dataset", path, "--learning-rate", 1e-3)
    assert scalars(run, "charts/held_out_accuracy") == [(8, 1)]


@pytest.mark.parametrize(
    ("sample", "flags", "expected"),
    [
        ("minari/v0.5.2_rgb_raw", [], ("ALE/Pong-v5", 0, "reset", False)),
        ("dopamine/v4.0.9_wrapped", ["--env-id", PONG], (PONG, 0.25, "zero", True)),
    ],
)
def test_evaluation_uses_the_preprocessing_of_the_data(sample, flags, expected, monkeypatch):
    main(il, "--dataset", SAMPLES / sample, *flags, *QUICK, "--run-dir", "run")
    made = []
    monkeypatch.setattr(il.Games, "play", lambda games, policy: made.append(games._envs[0]) or [0.0])
    main(il, "--evaluate", "run", "--eval-episodes", 1)
    (env,) = made
    padding = "reset" if env.reset(seed=0)[0][0].any() else "zero"
    sticky = env.unwrapped.ale.getFloat("repeat_action_probability")
    assert (env.unwrapped.spec.id, sticky, padding, "AtariPreprocessing" in str(env)) == expected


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


def test_init_model():
    first = train(il, run_dir="first")
    second = train(il, "--init-model", first, "--learning-rate", 1e-12, "--seed", 2)
    torch.testing.assert_close(weights(second), weights(first))
