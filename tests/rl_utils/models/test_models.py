import json
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from helpers import DATA, dqn, ppo, python, spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.dqn import CnnPolicy

from rl_utils.errors import UserError
from rl_utils.models import find_model, load_model, read_weights, save_model

SPACES = spaces(gym.spaces.Box(0, 255, (4, 44, 44), np.uint8), gym.spaces.Discrete(5))
FRAMES = torch.randint(256, (6, 4, 44, 44), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


class OwnPolicy(CnnPolicy):
    pass


class OwnExtractor(NatureCNN):
    pass


def sb3_zip(algorithm, policy="CnnPolicy", path="model.zip", actions=SPACES.single_action_space, **policy_kwargs):
    env = gym.Env()
    env.observation_space, env.action_space = gym.spaces.Box(0, 255, (44, 44, 4), np.uint8), actions
    options = {"buffer_size": 4} if algorithm is DQN else {"n_steps": 64}
    model = algorithm(policy, env, policy_kwargs=policy_kwargs, **options)
    for parameter in model.policy.parameters():  # no bias stays zero, and the target network differs
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save(path)
    return model.policy


def test_sb3_q_values_are_equal():
    theirs = sb3_zip(DQN, activation_fn=torch.nn.Tanh)  # with no net_arch, SB3 never applies it
    ours = load_model(dqn.QNetwork(SPACES), "model.zip")
    torch.testing.assert_close(ours(FRAMES), theirs.q_net(FRAMES))
    assert not torch.allclose(ours(FRAMES), theirs.q_net_target(FRAMES), atol=1e-3)


def test_sb3_logits_and_values_are_equal():
    theirs = sb3_zip(PPO)
    policy, values = load_model(ppo.Agent(SPACES), "model.zip")(FRAMES)
    torch.testing.assert_close(policy.logits, theirs.get_distribution(FRAMES).distribution.logits)
    torch.testing.assert_close(values, theirs.predict_values(FRAMES).squeeze(1))


@pytest.mark.slow
def test_sb3_is_not_imported():
    sb3_zip(DQN)
    program = "import sys; from rl_utils.models import *; print(len(read_weights(sys.argv[1])), *sys.modules)"
    count, *modules = python("-c", program, "model.zip").stdout.split()
    assert count == "10" and "torch" in modules and "stable_baselines3" not in modules


@pytest.mark.parametrize(
    ("algorithm", "options", "named"),
    [
        (DQN, {"policy": "MlpPolicy"}, "dqn.policies.DQNPolicy"),
        (PPO, {"policy": "MlpPolicy"}, "policies.ActorCriticPolicy"),
        (DQN, {"policy": OwnPolicy}, "test_models.OwnPolicy"),
        (DQN, {"policy": type("Local", (CnnPolicy,), {"__module__": "__main__"})}, "__main__.Local"),
        (DQN, {"features_extractor_class": OwnExtractor}, "OwnExtractor"),
        (DQN, {"normalize_images": False}, "normalize_images=False"),
        (DQN, {"net_arch": [5]}, r"q_net.q_net.2 \(net_arch\)"),
        (PPO, {"net_arch": [512]}, "mlp_extractor"),
        (PPO, {"share_features_extractor": False}, "share_features_extractor=False"),
        (PPO, {"actions": gym.spaces.MultiDiscrete([2, 3])}, "MultiDiscrete"),
    ],
)
def test_other_sb3_policies_are_refused_by_name(algorithm, options, named):
    sb3_zip(algorithm, **options)
    with pytest.raises(UserError, match=f"{named}.*only the CnnPolicy"):
        read_weights("model.zip")


def test_nothing_in_an_sb3_zip_is_run():
    class Trap:
        def __reduce__(self):
            return open, ("sprung", "w")

    sb3_zip(DQN)
    torch.save({"weight": Trap()}, "policy.pth")
    with zipfile.ZipFile("model.zip") as sound, zipfile.ZipFile("trap.zip", "w") as trap:
        trap.writestr("data", sound.read("data"))
        trap.write("policy.pth")
    with pytest.raises(UserError, match="more than tensors"):
        read_weights("trap.zip")
    assert not Path("sprung").exists()


def test_origin_and_the_ways_to_name_a_model():
    own = find_model(DATA / "formats/v1/dqn")
    assert (own.origin, len(own)) == ("own", 3)
    Path("logs").mkdir()
    sb3_zip(DQN, path="logs/pong.zip")
    Path("logs/args.json").write_text("not even JSON")
    for source in ("logs/pong.zip", "logs/pong", "logs"):
        found = find_model(source)
        assert (found, found.origin) == ((Path("logs/pong.zip"), {}, False), "sb3")
    Path("logs/later.zip").write_bytes(Path("logs/pong.zip").read_bytes())
    with pytest.raises(UserError, match="several SB3 models"):
        find_model("logs")
    Path("logs/later.zip").rename("logs/best_model.zip")
    assert find_model("logs").path.name == "best_model.zip"
    with pytest.raises(UserError, match="is not a model file"):
        find_model("mistyped/pong.zip")

    save_model(torch.nn.Linear(2, 2), "bare.cleanrl_model")
    assert find_model("bare.cleanrl_model").origin == "unknown"
    Path("args.json").write_text(json.dumps({"algorithm": "dqn", "seed": 1}))
    assert find_model("bare.cleanrl_model").origin == "unknown"


def test_a_mismatch_names_the_layer_and_both_shapes():
    sb3_zip(DQN, actions=gym.spaces.Discrete(3))
    with pytest.raises(UserError, match=r"network.9.weight has shape \(3, 512\), and this env needs \(5, 512\)"):
        load_model(dqn.QNetwork(SPACES), "model.zip")
    with pytest.raises(UserError, match=r"actor.weight is absent in the file, and has shape \(5, 512\) here"):
        load_model(ppo.Agent(SPACES), "model.zip")


def test_old_torch_files_and_a_leading_axis_load():
    saved = {"weight": torch.eye(2), "bias": torch.tensor([[3.0, 4.0]])}
    torch.save(saved, "old", _use_new_zipfile_serialization=False)
    assert load_model(torch.nn.Linear(2, 2), "old")(torch.ones(2)).tolist() == [4, 5]


def test_a_sound_file_of_another_kind_is_told_what_it_is():
    np.savez("demos.npz", obs=np.zeros(3))
    h5py.File("buffer.hdf5", "w").close()
    Path("buffer.pkl").write_bytes(pickle.dumps([1]))
    Path("jax").write_bytes(b"\x81\xa6params\x80")
    Path("pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("empty").touch()
    kinds = {
        DATA / "formats/v1/pong.clips": "dataset",
        DATA / "formats/v1/dqn/checkpoint.zip": "a run's checkpoint",
        DATA / "formats/v1/dqn/args.json": "text",
        "demos.npz": "NumPy .npz",
        "buffer.hdf5": "HDF5",
        "buffer.pkl": "pickle",
        "jax": "Flax",
        "pointer": "git lfs pull",
        "empty": "empty",
    }
    for path, kind in kinds.items():
        with pytest.raises(UserError, match=f"it is .*{kind}") as refused:
            read_weights(path)
        assert "damaged" not in str(refused.value)


def test_a_zip_that_was_cut_short_is_damaged():
    sb3_zip(DQN)
    Path("cut.zip").write_bytes(Path("model.zip").read_bytes()[:5000])
    with pytest.raises(UserError, match="damaged or incomplete"):
        read_weights(find_model("cut.zip").path)


def test_weights_of_a_compiled_module_load():
    source = dqn.QNetwork(SPACES)
    torch.save({f"_orig_mod.{name}": value for name, value in source.state_dict().items()}, "compiled.pt")
    torch.testing.assert_close(load_model(dqn.QNetwork(SPACES), "compiled.pt")(FRAMES), source(FRAMES))
