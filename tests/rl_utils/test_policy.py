"""`load_policy`, `--export`, and what a model knows of its env."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from helpers import DATA, PONG, SCRIPTS, anyppo, ddpg, dqn, drqv2, main, refusal, rlpd, rnnsac, train
from toy_envs import OBSERVATIONS, Spaces, Valve

from rl_utils.envs import normalisers
from rl_utils.errors import UserError
from rl_utils.evaluation import Games
from rl_utils.models import read_description
from rl_utils.observations import flatten
from rl_utils.policy import load_policy

SHORT_GAMES = "--env-kwargs", "max_num_frames_per_episode=200"
# A lost life falls within these, and a MsPacman's reward is 10 where its clipped one is 1.
FLAGS = {name: SHORT_GAMES for name in ("rainbow", "ppo", "il", "cql")}
FLAGS["dqn"] = "--env-kwargs", "max_num_frames_per_episode=1200", "--eval-epsilon", 0.5


def on_spaces(observations="vector", actions="discrete"):
    return "--env-id", "Spaces-v0", "--env-kwargs", f"observations={observations}", f"actions={actions}"


def returns_of_evaluate(script, capsys, *flags, model="run"):
    capsys.readouterr()
    main(script, "--evaluate", model, "--eval-episodes", 2, "--eval-num-envs", 1, *flags)
    return [float(word) for word in capsys.readouterr().out.split("returns: ")[1].splitlines()[0].split(", ")]


def returns_of_the_loop(policy):
    env, returns = policy.make_env(), []
    for _ in range(2):
        observation, _ = env.reset()
        policy.reset()
        total, done = 0.0, False
        while not done:
            action = policy(observation)
            assert policy.action_space.contains(action)
            observation, reward, terminated, truncated, _ = env.step(action)
            total, done = total + reward, terminated or truncated
        returns.append(total)
    env.close()
    return returns


def assert_the_file_acts_as_the_policy(path="policy.onnx"):
    """The file's inputs are taken from where its metadata says that the caller's work ends."""
    session, policy = onnxruntime.InferenceSession(path), load_policy("run", deterministic=True)
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert {each.name: each.shape for each in session.get_inputs()} == {
        k: v["shape"] for k, v in about["inputs"].items()
    }
    assert str(Path.cwd()).encode() not in Path(path).read_bytes()
    assert b"site-packages" not in Path(path).read_bytes()
    left = [(step.pop("step"), {k: v for k, v in step.items() if k != "how"}) for step in about["left_to_the_caller"]]
    callers_part = type(policy.description)(**policy.description.plain() | {"wrappers": left, "statistics": []})
    env = policy.make_env()
    stand_in = gym.Env()
    stand_in.observation_space, stand_in.action_space = env.observation_space, env.action_space
    stand_in.reset = lambda **_: (observation, {})
    stand_in.step = lambda _: (observation, 0, False, False, {})
    preprocess = callers_part.rebuild(stand_in)

    observation, info = env.reset()
    seen, extras, done = preprocess.reset()[0], {"previous_action": -9, "previous_reward": 0}, False
    if "hidden_state" in about["inputs"]:
        extras["hidden_state"] = np.zeros(about["inputs"]["hidden_state"]["shape"][1])
    for _ in range(5):
        given = flatten(seen) | extras | info
        feeds = {name: np.array([given[name]] * 3, each["dtype"]) for name, each in about["inputs"].items()}
        actions, *hidden_state = session.run(None, feeds)
        for _ in range(about["action_repeat"]):
            action = policy(observation)
            assert actions[2].shape == np.shape(action)
            np.testing.assert_allclose(actions[2], action, atol=1e-4)
            observation, reward, done, _, info = env.step(action)
        if done:
            break
        seen = preprocess.step(preprocess.action_space.sample())[0]
        extras = {
            "previous_action": action,
            "previous_reward": reward,
            "hidden_state": hidden_state and hidden_state[0][0],
        }


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_loop_scores_as_evaluate_does_and_the_onnx_file_acts_as_the_policy(name, capsys):
    train(SCRIPTS[name], *FLAGS.get(name, ()))
    expected = returns_of_evaluate(SCRIPTS[name], capsys, "--export", "policy.onnx")
    np.testing.assert_allclose(returns_of_the_loop(load_policy("run")), expected, rtol=1e-5, atol=1e-5)
    assert_the_file_acts_as_the_policy()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (anyppo, (*on_spaces("dict", "multi-discrete"), "--frame-stack", 2, "--frame-skip", 2, "--grayscale")),
        (anyppo, on_spaces("float", "integer-box")),
        (anyppo, ("--env-id", "Masked-v0")),
        (dqn, (*on_spaces("rgb"), "--image-size", 16, "--frame-stack", 2)),
    ],
    ids=["dict", "integers", "mask", "dqn"],
)
def test_the_same_on_other_spaces(script, flags, capsys):
    train(script, *flags)
    expected = returns_of_evaluate(script, capsys, "--export", "policy.onnx")
    np.testing.assert_allclose(returns_of_the_loop(load_policy("run")), expected, rtol=1e-5)
    assert_the_file_acts_as_the_policy()


@pytest.mark.slow
def test_an_onnx_input_has_its_keys_name_though_the_output_or_a_layer_would_have_it_too(monkeypatch):
    names = "action", "action_1", "linear", "cat", "tensors_0", "arm.état 1"
    parts = {name: gym.spaces.Box(-1, 1, (2,)) for name in names} | {"view": OBSERVATIONS["rgb"]}
    monkeypatch.setitem(OBSERVATIONS, "clashing", gym.spaces.Dict(parts))
    train(anyppo, *on_spaces("clashing", "box"))
    main(anyppo, "--evaluate", "run", "--export", "policy.onnx", "--eval-episodes", 0)
    assert {each.name for each in onnxruntime.InferenceSession("policy.onnx").get_inputs()} == set(parts)
    assert_the_file_acts_as_the_policy()


def test_a_bare_file_needs_no_env_and_takes_the_bare_envs_observations(monkeypatch):
    train(anyppo, *on_spaces("dict", "box"), "--frame-stack", 2, "--image-size", 8)
    shutil.move("run/ppo_compressed.cleanrl_model", "moved.cleanrl_model")
    monkeypatch.setattr(gym, "make", None)
    policy, env = load_policy("moved.cleanrl_model", deterministic=True), Spaces("dict", "box")
    assert policy.observation_space == env.observation_space
    assert policy.action_space == env.action_space
    first, second = env.reset(seed=0)[0], env.reset(seed=1)[0]
    at_the_start, after_the_first = policy(second), (policy.reset(), policy(first), policy(second))[-1]
    assert env.action_space.contains(at_the_start)
    assert not np.array_equal(at_the_start, after_the_first)  # It keeps a stack,
    policy.reset()
    assert np.array_equal(policy(second), at_the_start)  # and forgets it.


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda obs: obs.pop("joints"), "lacks 'joints'"),
        (lambda obs: obs.update(joints=np.zeros((1, 2))), r"'joints' has shape \(1, 2\)"),
        (lambda obs: obs.update(joints=np.float32([0, np.nan])), "'joints' is not finite"),
        (lambda obs: obs["camera"].update(front=obs["camera"]["front"] / 255), "'camera/front' has dtype float64"),
        (lambda obs: obs["camera"].update(front=obs["camera"]["front"].astype(int)), "'camera/front' has dtype int64"),
    ],
)
def test_an_observation_that_differs_is_named(spoil, message):
    policy = load_policy(train(anyppo, *on_spaces("dict")))
    spoil(observation := Spaces("dict").reset(seed=0)[0])
    with pytest.raises(UserError, match=message):
        policy(observation)


def test_a_mask_or_a_reward_that_the_model_needs_is_asked_for():
    masked = load_policy(train(anyppo, "--env-id", "Masked-v0", run_dir="masked"))
    with pytest.raises(UserError, match="action_mask="):
        masked([0])
    assert {masked([0], action_mask=[0, 0, 1, 0]) for _ in range(20)} == {3}
    recurrent = load_policy(train(rnnsac))
    recurrent([0, 0])
    with pytest.raises(UserError, match="reward="):
        recurrent([0, 0])


def test_an_env_that_differs_is_named(capsys):
    train(anyppo, *on_spaces("dict"))
    evaluate = anyppo, "--evaluate", "run", "--eval-episodes", 1, "--env-kwargs"
    assert "keys action_mask, camera/front, flags/0, joints, and" in refusal(
        capsys, main, *evaluate, "observations=vector"
    )
    line = refusal(capsys, train, anyppo, *on_spaces("dict", "multi-binary"), "--init-model", "run", run_dir="other")
    assert "the actions are MultiDiscrete([3]) for the model, and MultiDiscrete([2 2 2]) for the env" in line


def test_a_fork_runs_only_when_it_is_given(capsys):
    source = Path(ddpg.__file__).read_text().replace("256", "24") + "\nPath('ran').touch()\n"
    Path("fork.py").write_text(source)
    policy_script = type("Script", (), {})
    exec(compile(source, "fork.py", "exec"), names := {"__file__": "fork.py", "__name__": __name__})
    names["train"](names["Args"](env_id="Valve-v0", total_timesteps=5, learning_starts=2, run_dir="run"))
    Path("ran").unlink()
    with pytest.raises(UserError, match=r"fork\.py.*script="):
        load_policy("run")
    with pytest.raises(UserError, match="no Args and no make_model and no act"):
        load_policy("run", script=policy_script)
    assert not Path("ran").exists()
    assert load_policy("run", script="fork.py").model[0].fc1.out_features == 24


def test_a_model_cannot_name_a_class_to_build():
    description = read_description(train(ddpg) / "ddpg_continuous.cleanrl_model")
    description.wrappers = [("subprocess:Popen", {})]
    with pytest.raises(UserError, match="lacks"):
        description.rebuild(Valve())


def test_cleanrl_loads_our_file_strictly():
    state = torch.load(train(dqn, "--env-id", PONG) / "dqn_atari_compressed.cleanrl_model", weights_only=True)
    assert list(state) == [f"network.{layer}.{kind}" for layer in (0, 2, 4, 7, 9) for kind in ("weight", "bias")]
    network = torch.nn.Module()
    network.network = load_policy("run").model.network
    network.load_state_dict(state, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags"), [(rlpd, ("--preset", "sac", "--critics", 2)), (drqv2, ()), (SCRIPTS["cql"], SHORT_GAMES)]
)
def test_evaluate_builds_the_networks_that_the_file_needs(script, flags, capsys):
    train(script, *flags)
    (model,) = Path("run").glob("*.cleanrl_model")
    args = load_policy("run").args
    scores = script.evaluate(shutil.copy(model, "bare"), script.env_maker(args), args.env_id, 2, seed=1, num_envs=1)
    np.testing.assert_allclose(scores, returns_of_evaluate(script, capsys), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("folder", sorted((DATA / "formats").glob("v*/ddpg")), ids=lambda path: path.parent.name)
def test_a_model_of_an_earlier_release_is_a_policy(folder, capsys):
    expected = returns_of_evaluate(ddpg, capsys, model=folder)
    np.testing.assert_allclose(returns_of_the_loop(load_policy(folder)), expected, rtol=1e-5)


# ---- Gymnasium's NormalizeObservation, in a user's make_env ----


@pytest.fixture
def normalised(monkeypatch):
    def make_env(env_id, render_mode=None):
        made.append(gym.wrappers.NormalizeObservation(gym.make(env_id)))
        return made[-1]

    made = []
    monkeypatch.setattr(ddpg, "make_env", make_env)
    return made


def test_the_statistics_of_several_envs_are_pooled():
    parts = [np.random.default_rng(seed).normal(seed, 1 + seed, (10 + seed, 2)) for seed in range(3)]
    (both,) = normalisers.pooled([[{"mean": x.mean(0), "var": x.var(0), "count": len(x)}] for x in parts])
    np.testing.assert_allclose([both["mean"], both["var"]], [np.vstack(parts).mean(0), np.vstack(parts).var(0)])


@pytest.mark.slow
def test_evaluation_the_model_and_its_exports_use_trainings_statistics_frozen(normalised, hub, capsys):
    train(ddpg, "--env-id", "Valve-v0", "--eval-episodes", 2, "--eval-num-envs", 1, "--upload-model")
    training, evaluation = normalised[:2]
    assert 450 < training.obs_rms.mean < 550
    np.testing.assert_allclose(evaluation.obs_rms.mean, training.obs_rms.mean)
    np.testing.assert_allclose(evaluation.obs_rms.var, training.obs_rms.var)
    expected = json.loads(Path("run/status.json").read_text())["episode_returns"][-1][1]
    (repo,) = hub.repos
    for model in ("run", repo):
        np.testing.assert_allclose(returns_of_evaluate(ddpg, capsys, model=model), expected, rtol=1e-5)
        np.testing.assert_allclose(returns_of_the_loop(load_policy(model)), expected, rtol=1e-4)
    main(ddpg, "--evaluate", "run", "--export", "policy.onnx", "--eval-episodes", 0)
    assert_the_file_acts_as_the_policy()


def test_a_run_that_starts_from_a_model_goes_on_from_its_statistics(normalised):
    train(ddpg, "--env-id", "Valve-v0")
    before = normalised[0].obs_rms.count
    train(ddpg, "--env-id", "Valve-v0", "--init-model", "run", "--total-timesteps", 2, run_dir="tuned")
    assert normalised[-1].obs_rms.count == pytest.approx(before + 3)  # a reset and two steps


def test_an_env_without_the_models_normaliser_is_refused(normalised):
    model = train(ddpg, "--env-id", "Valve-v0") / "ddpg_continuous.cleanrl_model"
    with pytest.raises(UserError, match="NormalizeObservation"):
        Games(gym.make, "Valve-v0", 1, model=model)


class OwnNormaliser(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.seen = RunningMeanStd(shape=(1,))

    def observation(self, observation):
        self.seen.update(observation[None])
        return ((observation - self.seen.mean) / np.sqrt(self.seen.var + 1)).astype(np.float32)


def test_a_normaliser_of_the_users_own_is_frozen_too(monkeypatch, capsys):
    made = []
    monkeypatch.setattr(ddpg, "make_env", lambda name: made.append(OwnNormaliser(gym.make(name))) or made[-1])
    train(ddpg, "--env-id", "Valve-v0")
    expected = returns_of_evaluate(ddpg, capsys)
    assert made[-1].seen.count == pytest.approx(made[0].seen.count)
    np.testing.assert_allclose(made[-1].seen.mean, made[0].seen.mean)
    np.testing.assert_allclose(returns_of_the_loop(load_policy("run")), expected, rtol=1e-4)


def test_an_env_that_draws_from_numpy_has_the_same_episodes_in_each_evaluation(monkeypatch, capsys):
    monkeypatch.setattr(Valve, "step", lambda *_: (np.float32([500]), np.random.random(), False, False, {}))
    train(ddpg, "--env-id", "Valve-v0", "--eval-episodes", 2, "--eval-num-envs", 1, "--eval-frequency", 60)
    (_, first), (_, second) = json.loads(Path("run/status.json").read_text())["episode_returns"]
    assert first == second
    np.testing.assert_allclose(returns_of_evaluate(ddpg, capsys), first, rtol=1e-5)


def test_a_forks_model_is_not_scored_without_the_forks_wrapper(monkeypatch, capsys):
    def make_env(env_id):
        return gym.wrappers.TransformObservation(gym.make(env_id), lambda obs: -obs, None)

    with monkeypatch.context() as patch:
        patch.setattr(ddpg, "make_env", make_env)
        train(ddpg)
    assert "trained behind TransformObservation" in refusal(capsys, main, ddpg, "--evaluate", "run")
    with pytest.raises(UserError, match="script="):
        load_policy("run").make_env()
