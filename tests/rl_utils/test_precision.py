import copy

import gymnasium as gym
import pytest
import torch
from helpers import SCRIPTS, anyppo, dqn, refusal, scripts_with, spaces, train, weights

from rl_utils import checkpoint
from rl_utils.hardware import machine
from rl_utils.hardware.precision import use_bfloat16


def test_only_the_hidden_layers_round_and_only_in_training():
    plain = dqn.QNetwork(spaces(gym.spaces.Box(0, 255, (2, 36, 36), "uint8"), gym.spaces.Discrete(3)))
    plain.network[-1].bias.data += 100  # bfloat16 could not tell Q-values apart by less than 0.5 here.
    mixed, obs = copy.deepcopy(plain), torch.randint(256, (4, 2, 36, 36), dtype=torch.uint8)
    assert use_bfloat16(mixed)
    target = copy.deepcopy(mixed)
    assert target(obs).dtype == torch.float32
    assert 0 < (target(obs) - plain(obs)).abs().max() < 0.002
    assert mixed.eval()(obs).equal(plain(obs))
    assert mixed.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", scripts_with("precision"))
def test_a_script_convolves_in_bfloat16_and_keeps_float32_weights(name, toy_pixels, monkeypatch, capsys):
    monkeypatch.setattr(machine, "computes_bfloat16", lambda device: False)
    dtypes = []

    def watch(layer, _, output):
        if isinstance(layer, torch.nn.Conv2d) and output.grad_fn is not None and len(output) > 1:
            dtypes.append(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(watch):
        train(SCRIPTS[name], "--precision", "bf16")
    assert set(dtypes) == {torch.bfloat16}
    assert weights("run").isfinite().all()
    saved = torch.utils._pytree.tree_leaves(checkpoint.load("run/checkpoint.zip"))
    assert torch.bfloat16 not in {leaf.dtype for leaf in saved if isinstance(leaf, torch.Tensor)}
    assert "only emulates bfloat16" in capsys.readouterr().err


def test_a_network_without_convolutions_is_refused(capsys):
    assert "has none" in refusal(capsys, train, anyppo, "--env-id", "CartPole-v1", "--precision", "bf16")
