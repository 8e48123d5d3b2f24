import copy
import json
import re
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    ARM_DATA,
    DATA,
    drqv2,
    interrupted_at,
    main,
    record_arm,
    refusal,
    rlpd,
    scalars,
    spaces,
    train,
    weights,
)
from robot_samples import write_maniskill
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from rl_utils import datasets
from rl_utils.flags import settling
from rl_utils.metaworld import MetaWorld
from rl_utils.metaworld.__main__ import _main as record_expert

CAMERA = gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)
NESTED = gym.spaces.Dict(
    eyes=gym.spaces.Dict(rgb=CAMERA, depth=gym.spaces.Box(0, 9, (32, 32))), joints=gym.spaces.Box(0, 1, (2,))
)


def agent_for(env_id="Arm-v0", **flags):
    args, env = rlpd.Args(hidden_size=16, channels=(4,), **flags), rlpd.make_env(env_id)
    return rlpd.Agent(spaces(env.observation_space, env.action_space), args), args


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compression", ["auto", "none", "zstd-3"])
def test_the_buffer_gives_back_what_a_list_holds(compression):
    rb, held = rlpd.CompressedReplayBuffer(7, NESTED, CAMERA, n_envs=2, compression=compression, seed=0), {}
    both = gym.vector.utils.batch_space(NESTED, 2)
    both.seed(0)
    for step in range(0, 12, 2):
        obs, next_obs = both.sample(), both.sample()
        rb.add(obs, next_obs, obs["eyes"]["rgb"], [step, step + 1], [True, False], truncations=[False, True])
        held |= {step + env: [rlpd.flatten(obs), rlpd.flatten(next_obs), env] for env in range(2)}
    with pytest.raises(ValueError, match="expected observations of shape"):
        rb.add(obs, next_obs | {"joints": np.zeros((2, 3))}, obs["eyes"]["rgb"], [0, 0], [0, 0])
    batch = rb.sample(60)
    assert set(batch.rewards.flatten().tolist()) == set(range(5, 12))
    for row, number in enumerate(batch.rewards.flatten().tolist()):
        obs, next_obs, env = held[number]
        assert batch.dones[row] == (env == 0) and np.array_equal(batch.actions[row], obs["eyes/rgb"][env].ravel())
        assert all(np.array_equal(batch.observations[key][row], obs[key][env]) for key in obs)
        assert all(np.array_equal(batch.next_observations[key][row], next_obs[key][env]) for key in obs)


def test_an_observation_may_have_any_name():
    space = gym.spaces.Dict({name: gym.spaces.Box(0, 9, (1,)) for name in ("device", "observation.state")})
    rb = rlpd.CompressedReplayBuffer(4, space, gym.spaces.Box(-1, 1, (1,)))
    obs = {"device": np.array([[3]]), "observation.state": np.array([[5]])}
    rb.add(obs, obs, [0], [0], [False])
    assert {key: part.item() for key, part in rb.sample(1).observations.items()} == {
        key: obs[key].item() for key in obs
    }


def test_half_of_each_batch_is_demonstrations():
    env, demos = rlpd.make_env("Arm-v0"), datasets.Demonstrations([ARM_DATA], needs_rewards=True)
    rb = rlpd.CompressedReplayBuffer(9, env.observation_space, env.action_space, seed=0)
    obs = {key: part[None] for key, part in env.reset(seed=0)[0].items()}
    rb.add(obs, obs, [[12]], [-1], [False])
    batch = rlpd.sample_both(rb, demos, 200)
    assert (batch.rewards[:100] == -1).all() and batch.rewards[100:].equal(batch.dones[100:]) and batch.dones.any()
    moves = batch.next_observations["joints"] - batch.observations["joints"]
    torch.testing.assert_close(moves, (batch.actions - 12) / 2)


def test_the_batched_critics_are_separate_networks():
    agent, _ = agent_for("Pendulum-v1", critics=3)
    for weight in agent.critics.parameters():
        weight.data.normal_()
    states, actions = torch.randn(5, 3), torch.randn(5, 1)
    values = agent.critics([states], actions)
    for number in range(3):
        x = torch.cat((states, actions), dim=1)
        for layer in agent.critics.layers:
            x = x @ layer["weight"][number] + layer["bias"][number]
            if "gain" in layer:
                x = torch.layer_norm(x, (16,), layer["gain"][number, 0], layer["shift"][number, 0]).relu()
        torch.testing.assert_close(values[number], x, rtol=1e-4, atol=1e-4)
    pairs = (torch.cdist(agent.critics([states], actions, 2)[..., 0], values[..., 0]).argmin(dim=1) for _ in range(50))
    assert {frozenset(pair.tolist()) for pair in pairs} == {frozenset(pair) for pair in ((0, 1), (0, 2), (1, 2))}


def test_the_losses_of_the_sac_preset_are_sb3s(monkeypatch):
    torch.manual_seed(0)
    agent, args = agent_for("Pendulum-v1", preset="sac", alpha=0.3)
    target = agent_for("Pendulum-v1", preset="sac")[0]
    model = SAC("MlpPolicy", "Pendulum-v1", 0.0, ent_coef="auto_0.3", policy_kwargs={"net_arch": [16, 16]})
    model.actor.latent_pi.load_state_dict(agent.actor.hidden.state_dict())
    for head, weight, bias in zip((model.actor.mu, model.actor.log_std), *agent.actor.head.parameters(), strict=True):
        head.load_state_dict({"weight": weight[None], "bias": bias[None]})
    for ours, theirs in ((agent, model.critic), (target, model.critic_target)):
        for number, network in enumerate(theirs.q_networks):
            for layer, linear in zip(ours.critics.layers, network[::2], strict=True):
                linear.load_state_dict({"weight": layer["weight"][number].T, "bias": layer["bias"][number, 0]})

    obs, next_obs, actions, rewards, noise = (torch.rand(32, width) * 2 - 1 for width in (3, 3, 1, 1, 1))
    dones = (rewards > 0.5).float()
    monkeypatch.setattr(torch, "randn_like", lambda _: noise)
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: noise)
    model.replay_buffer.sample = lambda *_, **__: ReplayBufferSamples(obs, actions, next_obs, dones, rewards)
    model.set_logger(Logger(None, []))
    model.train(1, 32)

    batch = rlpd.Batch({"observation": obs}, 2 * actions, {"observation": next_obs}, dones, rewards)
    loss, _, features = rlpd.critic_loss(agent, target, batch, args)
    ours = [loss, *rlpd.actor_loss(agent, features, batch.actions, args)[:2]]
    theirs = [model.logger.name_to_value[f"train/{name}_loss"] for name in ("critic", "actor", "ent_coef")]
    assert [value.item() for value in ours] == pytest.approx(theirs, rel=1e-4)


def test_only_the_critics_train_the_encoder_and_the_target_takes_some_of_them():
    agent, args = agent_for(critics=3, critics_in_target=1, entropy_in_target=False, gamma=1)
    target, demos = copy.deepcopy(agent), datasets.Demonstrations([ARM_DATA])
    for critics, biases in ((agent.critics, [0, 0, 0]), (target.critics, [1, 2, 3])):
        critics.layers[-1]["bias"].data[:, 0, 0] = torch.tensor(biases)
    target.critics.layers[-1]["weight"].data.zero_()
    obs, next_obs = demos.tensors(np.arange(4))
    batch = rlpd.Batch(obs, torch.full((4, 1), 12.0), next_obs, torch.zeros(4, 1), torch.zeros(4, 1))
    loss, _, features = rlpd.critic_loss(agent, target, batch, args)
    rlpd.actor_loss(agent, features, batch.actions, args)[0].backward()
    assert all(weight.grad is None for weight in agent.encoder.parameters())
    loss.backward()
    assert all(weight.grad.any() for weight in agent.encoder.parameters())
    agent.critics.layers[-1]["weight"].data.zero_()
    assert {rlpd.critic_loss(agent, target, batch, args)[0].item() for _ in range(40)} == {1, 4, 9}


def test_a_cameras_colours_and_depth_get_one_shift():
    depth = torch.arange(64.0).view(1, 1, 8, 8).repeat(200, 1, 1, 1)
    colours, shifted = rlpd.random_shift([depth.byte().repeat(1, 3, 1, 1), depth], 1)
    padded = np.pad(depth[0, 0], 1, "edge")
    crops = {padded[y : y + 8, x : x + 8].tobytes() for y in range(3) for x in range(3)}
    assert (colours == shifted).all() and {each.numpy().tobytes() for each in shifted} == crops


@pytest.mark.parametrize(("shared_shift", "distinct"), [(True, 1), (False, 2)])
def test_the_actor_and_the_target_see_one_shift_of_the_next_images(shared_shift, distinct):
    agent, args = agent_for(shared_shift=shared_shift)
    target, seen = copy.deepcopy(agent), []
    for each in (agent, target):
        each.encoder.convolutions[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
    obs, next_obs = datasets.Demonstrations([ARM_DATA]).tensors(np.arange(8))
    rlpd.critic_loss(agent, target, rlpd.Batch(obs, torch.full((8, 1), 12.0), next_obs, *torch.zeros(2, 8, 1)), args)
    assert len(torch.stack(seen[:2]).unique(dim=0)) == distinct


@pytest.mark.parametrize("fresh", [True, False])
def test_the_actor_sees_the_encoder_that_the_critics_have_just_updated(fresh, monkeypatch):
    critic_loss, actor_loss, batches, matches = rlpd.critic_loss, rlpd.actor_loss, [], []

    def actor_spy(agent, features, *rest):
        matches.append(features[0].equal(agent.encoder(batches[-1].observations)[0]))
        return actor_loss(agent, features, *rest)

    monkeypatch.setattr(rlpd, "critic_loss", lambda *given: batches.append(given[2]) or critic_loss(*given))
    monkeypatch.setattr(rlpd, "actor_loss", actor_spy)
    train(rlpd, "--total-timesteps", 22, "--max-shift", 0, "--fresh-features" if fresh else "--no-fresh-features")
    assert matches == [fresh] * 2


def test_antmaze_subtracts_one_from_each_reward():
    agent, args = agent_for("Pendulum-v1", preset="antmaze")
    agent.critics.layers[-1]["weight"].data.zero_()  # Each value is then 0.
    obs = {"observation": torch.zeros(1, 3)}
    batch = rlpd.Batch(obs, torch.zeros(1, 1), obs, torch.zeros(1, 1), rewards=torch.tensor([[4.0]]))
    assert rlpd.critic_loss(agent, agent, batch, args)[0].item() == 3**2


def test_weights_start_as_xaviers():
    agent, _ = agent_for()
    critic, convolution = agent.critics.layers[0], agent.encoder.convolutions[0][0]
    fans = [(critic["weight"], 101 + 16), (convolution.weight, 9 * (3 + 4)), (agent.actor.hidden[0].weight, 100 + 16)]
    for weight, fan in fans:
        assert 0.85 < weight.abs().max() / (6 / fan) ** 0.5 <= 1
    assert not any(weight.any() for name, weight in agent.named_parameters() if name.endswith("bias"))


@pytest.mark.rendering
@pytest.mark.slow
def test_the_pixels_preset_sees_dm_control_as_the_paper_does():
    args, seen = rlpd.Args(preset="pixels"), []
    with rlpd.env_maker(args)("dm_control/cartpole-balance-v0") as env:
        env.reset(seed=0)
        obs, reward, *_ = env.step(np.zeros(1, np.float32))
    assert {key: part.shape for key, part in obs.items()} == {"observation": (3, 3, 64, 64)}
    assert 1.9 < reward <= 2  # of two frames with the pole upright
    agent = rlpd.Agent(spaces(env.observation_space, env.action_space), args)
    agent.encoder.convolutions[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    agent({"observation": torch.from_numpy(obs["observation"][None])})
    assert np.allclose(seen[0].numpy(), obs["observation"].reshape(1, 9, 64, 64) / 255)
    assert seen[0].std() > 0.05


def test_the_pixels_preset_keeps_an_envs_own_cameras_and_steps():
    env = rlpd.env_maker(rlpd.Args(preset="pixels"))("Arm-v0")
    before, after = env.reset(seed=0)[0], env.step(np.float32([14]))[0]
    assert list(after) == ["joints", "pixels/front"]
    assert after["joints"] - before["joints"] == pytest.approx(1)


@pytest.mark.parametrize("preset", ["paper", "pixels", "antmaze"])
def test_a_run_of_an_earlier_release_keeps_its_behaviour_whatever_its_preset(preset):
    folder = Path(shutil.copytree(DATA / "formats/v4/rlpd", "run"))
    saved = json.loads((folder / "args.json").read_text())
    (folder / "args.json").write_text(json.dumps(saved | {"preset": preset}))
    args = rlpd.Args(preset=preset)
    settling.for_resume(args, folder)
    assert not any((args.from_pixels, args.reward_shift, args.shared_shift, args.fresh_features, args.action_repeat))
    assert args.centre_pixels


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--total-timesteps 500", "--total-timesteps 0 --cloning-steps 200"])
def test_it_learns_from_a_camera(flags):
    record_arm("arm.demos", 10)
    small = "--preset cpu --dataset arm.demos --batch-size 32 --hidden-size 32 --channels 8 --learning-starts 50"
    main(rlpd, *small.split(), *flags.split(), "--run-dir", "run")
    assert scalars("run", "eval/success_rate")[-1][1] == 1


@pytest.mark.slow
def test_compression_changes_no_weight_and_cloning_resumes_exactly():
    flags = "--cloning-steps", 5, "--cloning-weight", 1, "--frame-stack", 2
    expected = weights(train(rlpd, *flags, "--compression", "none", run_dir="plain"))
    with interrupted_at(0):
        train(rlpd, *flags)
    assert weights(train(rlpd, *flags)).equal(expected)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["lerobot", "maniskill"])
def test_plain_cloning_needs_no_env_and_no_rewards(source, capsys):
    data = DATA / "datasets/robots/lerobot_v2.1" if source == "lerobot" else write_maniskill("a.h5")
    flags = "--dataset", data, "--env-id", "", "--cloning-steps", 30, "--image-size", 16, "--eval-episodes", 1
    run = train(rlpd, *flags, "--total-timesteps", 0)
    errors = re.findall(r"squared error is ([\d.]+)", capsys.readouterr().err)
    assert len(errors) == 10 and json.loads((run / "status.json").read_text())["step"] == 30

    demos, args = datasets.Demonstrations([data], image_size=16), rlpd.Args(channels=(4, 4), hidden_size=8, critics=3)
    args.feature_size = 4
    agent = rlpd.load_model(rlpd.Agent(demos, args), run / "rlpd_continuous_compressed.cleanrl_model")
    rows = demos.hold_out(0.1, seed=1)[1]
    obs = {key: torch.from_numpy(part) for key, part in demos.observations(rows).items()}
    actions = agent(obs).detach().numpy()  # They are in the data's own units, which reach 90.
    by_hand = np.square((actions - demos.actions[rows]) / (np.ptp(demos.actions, axis=0) / 2)).mean()
    assert float(errors[-1]) == pytest.approx(by_hand, abs=1e-4) and np.abs(actions).max() > 1
    assert "give --env-id" in refusal(capsys, train, rlpd, *flags, run_dir="other")


@pytest.mark.slow
def test_a_run_refuses_other_data_and_cloning_does_not_turn_into_training(capsys):
    with interrupted_at(30):
        train(rlpd)
    assert "not the data" in refusal(capsys, train, rlpd, "--dataset", record_arm("other.demos", seed=1))
    train(rlpd, "--cloning-steps", 2, "--total-timesteps", 0, run_dir="cloned")
    assert "--init-model" in refusal(capsys, train, rlpd, "--cloning-steps", 2, run_dir="cloned")


def test_drqv2_sees_an_envs_own_cameras():
    obs, _ = drqv2.make_env("Arm-v0", image_size=16).reset(seed=0)
    assert np.array_equal(obs[-1].transpose(1, 2, 0), gym.make("Arm-v0").reset(seed=0)[0]["pixels"]["front"])


@pytest.mark.slow
def test_metaworlds_expert_succeeds_and_a_run_on_it_resumes_exactly(capsys):
    record_expert(["metaworld/drawer-open-v3", "a.demos", "--episodes", "2"])
    first, second = datasets.read("a.demos").episodes()
    assert first.rewards.tolist() == first.terminations.tolist() == [0] * (len(first.actions) - 1) + [1]
    assert not np.array_equal(first.actions[:9], second.actions[:9])  # Each reset moves the drawer.
    flags = "--dataset", "a.demos", "--env-id", "", "--total-timesteps", 240, "--learning-starts", 200
    with interrupted_at(220):
        train(rlpd, *flags)
    main(rlpd, "--resume", "run")
    assert weights("run").equal(weights(train(rlpd, *flags, run_dir="whole")))
    assert "metaworld/drawer-open-v3" in Path("run/args.json").read_text() and "warning" not in capsys.readouterr().err
    with pytest.raises(ValueError, match="did you mean metaworld/drawer-open-v3"):
        MetaWorld("metaworld/drawer-open")
