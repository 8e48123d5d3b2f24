"""Models from elsewhere, through the scripts: --init-model, SB3's zips, CleanRL's call, and --save-dataset."""

import io
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    PONG,
    SCRIPTS,
    dqn,
    il,
    interrupted_at,
    main,
    make_toy_env,
    ppo,
    rainbow,
    refusal,
    scripts_with,
    train,
    weights,
)
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv, WarpFrame
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from rl_utils import atari, checkpoint, datasets
from rl_utils.evaluation import Games
from rl_utils.models import read_weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name not in scripts_with("dataset")])
def test_init_model_starts_networks_and_targets_and_is_not_loaded_again(name, toy_pixels):
    script, sizes = SCRIPTS[name], {"rainbow": ["--hidden-size", 8], "rnnsac": ["--lstm-size", 5]}.get(name, [])
    source = train(script, *sizes, "--seed", 7, run_dir="source")
    whole = train(script, "--init-model", source, run_dir="whole")  # The sizes follow the model.
    with interrupted_at(1):
        train(script, "--init-model", source)
    assert weights("run").equal(weights(source)) and not weights(whole).equal(weights(source))
    state = checkpoint.load("run/checkpoint.zip")["state"]["script"]
    if name == "drqv2":
        state["critic"] = {k.removeprefix("critic."): v for k, v in state["agent"].items() if "critic." in k}
    for key in (key for key in state if key.startswith("target_")):
        torch.testing.assert_close(state[key], state.get(key.removeprefix("target_")) or state["q_network"])
    source.rename("gone")
    assert weights(train(script, "--init-model", source)).equal(weights(whole))


def as_foreign(folder):
    """The run's weights alone, as another program would save them."""
    torch.save(dict(torch.load(folder / "dqn_atari_compressed.cleanrl_model", weights_only=True)), "bare.pt")
    return "bare.pt"


def test_a_model_that_does_not_fit_names_the_layer_and_both_shapes(toy_pixels, capsys):
    source = train(dqn, run_dir="source")
    message = refusal(capsys, train, dqn, "--init-model", source, "--frame-stack", 2)
    assert "shape (4, 36, 36) for the model, and uint8 of shape (2, 36, 36) for the env" in message
    message = refusal(capsys, train, dqn, "--init-model", as_foreign(source), "--frame-stack", 2)
    assert "network.0.weight has shape (32, 4, 8, 8), and this env needs (32, 2, 8, 8)" in message
    assert not Path("run").exists()


@pytest.mark.parametrize(("script", "algorithm"), [(dqn, DQN), (ppo, PPO)])
def test_an_sb3_zip_is_evaluated_on_sb3s_frames_and_starts_a_run(script, algorithm, monkeypatch, capsys):
    envs = VecFrameStack(make_atari_env(PONG, seed=0), 4)
    algorithm("CnnPolicy", envs, **({"buffer_size": 4} if algorithm is DQN else {})).save("pong")
    seen, play = [], Games.play
    monkeypatch.setitem(Games.__init__.__kwdefaults__, "max_steps", 3)
    monkeypatch.setattr(Games, "play", lambda games, act: play(games, lambda obs: seen.append(obs.copy()) or act(obs)))
    main(script, "--evaluate", "pong.zip", "--env-id", PONG, "--eval-episodes", 1)
    output = capsys.readouterr()
    assert "make_atari_env" in output.err and "mean return" in output.out
    assert not seen[0][0, :3].any() and set(np.unique(seen[0][0, 3])) >= {87, 236}  # zero padding, then Pong's grays

    with interrupted_at(1):
        train(script, "--init-model", "pong.zip", "--env-id", PONG)
    torch.testing.assert_close(read_weights(next(Path("run").glob("*model"))), read_weights("pong.zip"), rtol=0, atol=0)
    assert '"sb3_frames": true' in Path("run/args.json").read_text()


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_evaluate_takes_cleanrls_make_env(name, toy_pixels):
    script, calls = SCRIPTS[name], []

    def with_seed(env_id, seed, idx, capture_video, run_name):
        calls.append((env_id, idx, capture_video, run_name))
        return lambda: gym.wrappers.RecordEpisodeStatistics(make_toy_env(env_id))

    def without_seed(env_id, idx, capture_video, run_name):
        return with_seed(env_id, 0, idx, capture_video, run_name)

    (model,) = train(script).glob("*.cleanrl_model")
    Model, make_env = (dqn.QNetwork, with_seed) if name == "dqn" else (ppo.Agent, without_seed)
    options = {"eval_episodes": 3, "run_name": "eval", "Model": Model, "device": "cpu", "capture_video": False}
    assert script.evaluate(model, make_env, "Lamp", **options) == script.evaluate(model, make_toy_env, "Lamp", 3)
    assert calls == [("Lamp", index, False, "eval") for index in range(3)]


@pytest.mark.parametrize("name", [name for name in scripts_with("save_dataset") if name not in scripts_with("dataset")])
def test_each_atari_script_records_its_own_model_for_cloning(name, monkeypatch):
    script = SCRIPTS[name]
    flags = {"dqn": [], "ppo": [], "rainbow": ["--encoder", "data-efficient", "--hidden-size", 8]}[name]
    with interrupted_at(1):
        train(script, "--env-id", PONG, "--frame-stack", 2, *flags)
    monkeypatch.setitem(Games.__init__.__kwdefaults__, "max_steps", 3)
    greedy = [] if script is ppo else ["--eval-epsilon", 0]
    main(script, "--evaluate", "run", "--eval-episodes", 1, "--save-dataset", "x.clips", "--dataset-steps", 30, *greedy)
    dataset = datasets.read("x.clips")
    (chunk,) = dataset
    assert (dataset.origin.env_id, dataset.origin.frame_stack, len(chunk.actions)) == (PONG, 2, 30)
    if script is not ppo:
        with Games(lambda env_id: script.make_env(env_id, frame_stack=2), PONG, 1) as games:
            (path,) = Path("run").glob("*.cleanrl_model")
            network = script.QNetwork(games, **(rainbow.saved_sizes(path) if script is rainbow else {})).eval()
        network.load_state_dict(read_weights(path))
        assert network(torch.tensor(chunk.observations)).argmax(dim=1).tolist() == chunk.actions.tolist()
    main(il, "--dataset", "x.clips", "--total-timesteps", 1, "--eval-episodes", 0, "--run-dir", "clone")
    assert read_weights("clone/il_offline.cleanrl_model")["network.0.weight"].shape[1] == 2


def test_recurrent_sacs_inputs_and_sizes_follow_its_flags_and_its_model_needs_none(capsys):
    flags = "--layer-sizes 7 6 5 --lstm-size 3 --no-use-prev-action"
    saved = read_weights(train(SCRIPTS["rnnsac"], *flags.split()) / "rnnsac_pomdp.cleanrl_model")
    shapes = [tuple(value.shape) for key, value in saved.items() if "weight" in key]
    assert shapes == [(7, 2 + 1), (6, 7), (5, 6), (4 * 3, 5), (4 * 3, 3), (2, 3)]  # two positions and the reward
    main(SCRIPTS["rnnsac"], "--evaluate", "run", "--eval-episodes", 1)
    assert "mean return" in capsys.readouterr().out


@pytest.mark.parametrize(("script", "skip"), [(dqn, 4), (ppo, 16), (rainbow, 16), (il, 3)])
def test_the_frame_skip_is_the_flags_whatever_the_id_says(script, skip):
    for frames in ({}, {"cleanrl_frames": True}):
        env = script.env_maker(script.Args(frame_skip=skip, **frames))("ALE/Pong-v5")
        env.reset(seed=0)
        start = env.unwrapped.ale.getFrameNumber()
        env.step(0)
        assert env.unwrapped.ale.getFrameNumber() - start == skip


def test_a_skip_of_16_gives_the_frames_that_sb3_makes_of_an_id_that_skips_4():
    theirs = WarpFrame(MaxAndSkipEnv(gym.make("ALE/Pong-v5", repeat_action_probability=0)))
    ours = atari.SB3Frames(atari.make("ALE/Pong-v5", sticky_actions=0), frame_skip=16)
    theirs.reset(seed=0)
    ours.env.reset(seed=0)  # below the no-ops
    for action in np.random.default_rng(0).integers(6, size=40):
        assert np.array_equal(ours.step(action)[0], theirs.step(action)[0][..., 0])


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--env-id ALE/Pong-v5", "--frame-skip 16"),
        ("--env-id Pong-v4", "--frame-skip 12"),
        ("--env-id ALE/Pong-v5 --frame-skip 4", None),
        (f"--env-id {PONG}", None),
    ],
)
def test_a_foreign_model_on_an_id_that_skips_is_told_of_the_flag(flags, advice, toy_pixels, capsys):
    main(dqn, "--evaluate", as_foreign(train(dqn)), "--eval-episodes", 1, *flags.split())
    said = capsys.readouterr().err
    assert advice in said if advice else "skip" not in said


def test_cleanrls_rainbow_loads_with_its_noise_and_atoms_even_if_compiled(toy_pixels, capsys):
    run = train(rainbow, "--hidden-size", 8, "--n-atoms", 5)
    ours = read_weights(run / "rainbow_atari_compressed.cleanrl_model")
    noise = {name.removesuffix("mu") + "epsilon": torch.ones_like(ours[name]) for name in ours if name.endswith("_mu")}
    theirs = {"support": torch.linspace(-10, 10, 5)} | ours | noise
    torch.save({f"_orig_mod.{name}": value for name, value in theirs.items()}, "bare.pt")
    main(rainbow, "--evaluate", "bare.pt", "--env-id", PONG, "--eval-episodes", 1)
    assert "add --cleanrl-frames" in capsys.readouterr().err
    with interrupted_at(1):
        train(rainbow, "--init-model", "bare.pt", "--hidden-size", 8, "--n-atoms", 5, run_dir="second")
    assert weights("second").equal(weights(run))


def test_an_sb3_zip_of_a_compiled_policy_loads():
    PPO("CnnPolicy", VecFrameStack(make_atari_env(PONG, seed=0), 4), n_steps=8, batch_size=8).save("plain")
    with zipfile.ZipFile("plain.zip") as source, zipfile.ZipFile("compiled.zip", "w") as target:
        target.writestr("data", source.read("data"))
        with target.open("policy.pth", "w") as member:
            saved = torch.load(io.BytesIO(source.read("policy.pth")))
            torch.save({f"_orig_mod.{name}": value for name, value in saved.items()}, member)
    torch.testing.assert_close(read_weights("compiled.zip"), read_weights("plain.zip"), rtol=0, atol=0)
