import copy
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import PONG, Lamp, cql, dqn, main, make_toy_env, scalars, small, spaces, train, weights

from rl_utils import cli, datasets

SPACES = spaces(gym.spaces.Box(0, 255, (2, 36, 36), np.uint8), gym.spaces.Discrete(3))


class Fixed:
    """In place of a network: the same quantiles, whatever it sees."""

    def __init__(self, quantiles):
        self.quantiles = lambda frames: torch.tensor([quantiles] * len(frames))


def test_the_loss_worked_out_on_paper():
    """Two quantiles, at tau = 1/4 and 3/4. The logged action 0 has theta = (0, 2), and so Q = (1, 3)."""
    online, target = Fixed([[0.0, 2.0], [3.0, 3.0]]), Fixed([[-9.0, 9.0], [-1.0, 4.0]])

    def loss(done, **flags):
        one = torch.ones(1, 1)
        batch = cql.Batch(one, torch.tensor([[0]]), one, done * one, 7 * one, 0.5 * one, None)
        return cql.cql_loss(online, target, batch, cql.Args(**flags))[0].item()

    # a* = 1, so y = 1 + (-1, 4) / 2 = (0.5, 3). From theta = 0 the errors are 0.5 and 3, and from 2, -1.5 and 1.
    td = (0.125 / 4 + 2.5 / 4) / 2 + (1 / 4 + 0.5 * 3 / 4) / 2
    assert loss(0, min_q_weight=0) == pytest.approx(td)
    assert loss(0, min_q_weight=10) == pytest.approx(td + 10 * (math.log(math.e + math.e**3) - 1))
    assert loss(1, min_q_weight=0) == pytest.approx(0.5 / 4 + 0.5 / 4)  # y = 1
    assert loss(1, min_q_weight=0, clip_rewards=False) == pytest.approx(6.5 / 4 + 4.5 * 3 / 4)  # y = 7


@pytest.mark.slow
def test_the_loss_and_the_gradients_are_tianshous():
    from tianshou.algorithm import DiscreteCQL
    from tianshou.algorithm.modelfree.qrdqn import QRDQNPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import ReplayBuffer

    class Theirs(torch.nn.Module):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def forward(self, obs, state=None, info=None):
            return self.network.quantiles(torch.as_tensor(obs)), state

    torch.manual_seed(0)
    rng, ours = np.random.default_rng(0), cql.QNetwork(SPACES, n_quantiles=7)
    ours.network[-1].weight.data *= 100  # so that errors lie on both sides of the Huber loss's bend
    other = copy.deepcopy(ours)
    obs, next_obs = rng.integers(256, size=(2, 8, 2, 36, 36), dtype=np.uint8)
    actions, rewards, ends = rng.integers(3, size=8), rng.integers(-1, 2, size=8).astype(float), np.arange(8) % 3 == 0
    policy = QRDQNPolicy(model=Theirs(other), action_space=SPACES.single_action_space)
    options = {"num_quantiles": 7, "min_q_weight": 10, "gamma": 0.9, "target_update_freq": 500}
    algorithm = DiscreteCQL(policy=policy, optim=AdamOptimizerFactory(lr=0), **options)
    buffer = ReplayBuffer.from_data(obs, actions, rewards, ends, np.zeros(8, bool), ends, next_obs)
    theirs = algorithm._update_with_batch(algorithm._preprocess_batch(buffer[np.arange(8)], buffer, np.arange(8)))

    columns = [torch.tensor(column, dtype=torch.float32).view(8, 1) for column in (ends, rewards, [0.9] * 8)]
    batch = cql.Batch(torch.tensor(obs), torch.tensor(actions).view(8, 1), torch.tensor(next_obs), *columns, None)
    loss, parts = cql.cql_loss(ours, copy.deepcopy(ours), batch, cql.Args())
    loss.backward()
    assert (loss.item(), parts["losses/td_loss"].item()) == pytest.approx((theirs.loss, theirs.qr_loss), rel=1e-5)
    for mine, its in zip(ours.parameters(), other.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, its.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("flags", "largest_pixel"), [([], 255), (["--preset", "paper"], 1)])
def test_it_learns_as_a_plain_network_does_from_pixels_of_that_range(flags, largest_pixel):
    args = cli.parse(cql.Args, [*flags, "--n-quantiles", "3", "--adam-eps", "1e-3"])
    torch.manual_seed(0)
    plain = cql.QNetwork(SPACES, 3).network
    torch.manual_seed(0)
    ours, optimizer = cql.make_learner(SPACES, args, "cpu")
    plain_optimizer = torch.optim.Adam(plain.parameters(), args.learning_rate, eps=1e-3)
    for _ in range(5):
        frames = torch.randint(256, (4, 2, 36, 36), dtype=torch.uint8)
        outputs = ours.quantiles(frames).flatten(1), plain(frames / 255 * largest_pixel)
        torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
        for output, adam in zip(outputs, (optimizer, plain_optimizer), strict=True):
            adam.zero_grad()
            (output - 1).square().mean().backward()
            adam.step()


def write_lamp(path, steps, act):
    """Rows of the toy env. The successor of each episode's last row is left out."""
    env, rng = make_toy_env(PONG, frame_stack=1), np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    with datasets.Writer(path, datasets.Origin(env_id=PONG)) as writer:
        for _ in range(steps):
            action = act(env.unwrapped.side, rng)
            next_obs, reward, _, cut, _ = env.step(action)
            writer.add(obs[None], [action], [reward], next_obs[None], [False], [cut], has_next=[not cut])
            obs = env.reset()[0] if cut else next_obs


@pytest.mark.slow
def test_it_beats_the_random_play_that_it_learns_from_and_never_bootstraps_from_a_missing_successor(monkeypatch):
    write_lamp("lamp.clips", 600, lambda side, rng: rng.integers(2))
    drawn, loss = [], cql.cql_loss
    monkeypatch.setattr(cql, "make_env", make_toy_env)
    monkeypatch.setattr(cql, "cql_loss", lambda *given: drawn.extend(given[2].indices) or loss(*given))
    flags = "--total-timesteps 150 --batch-size 16 --n-quantiles 4 --min-q-weight 0.1 --gamma 0.5 --learning-rate 1e-3"
    run = train(cql, "--dataset", "lamp.clips", *flags.split(), "--target-network-frequency", 10, "--eval-episodes", 3)
    assert scalars(run, "eval/mean_return")[-1][1] > 11  # of 12; the data scores 6
    assert {row % 12 for row in drawn} == set(range(11))
    q_network = cql.load_model(
        cql.QNetwork(spaces(make_toy_env(PONG, frame_stack=1).observation_space, Lamp.action_space), 4),
        run / "best.cleanrl_model",
    )
    values = q_network(torch.tensor(next(iter(datasets.read("lamp.clips"))).observations))
    assert values.amax(dim=1).mean().item() == pytest.approx(1 / (1 - 0.5), abs=0.25)


@pytest.mark.slow
def test_the_weights_do_not_depend_on_where_the_data_is_held():
    flags = [word for word in small(cql) if not word.endswith(".gz") and word != "--dataset"]
    train(dqn, "--env-id", PONG, run_dir="expert")
    main(cql, *flags, "--expert", "expert", "--expert-steps", 80, "--save-dataset", "a.clips", "--run-dir", "disk")
    for codec in ("none", "tiles"):
        main(cql, *flags, "--dataset", "a.clips", "--compression", codec, "--run-dir", codec)
        assert weights(Path(codec)).equal(weights("disk"))


def test_the_preset_is_the_papers():
    args = cli.parse(cql.Args, ["--preset", "paper", "--min-q-weight", "1"])
    assert (args.min_q_weight, args.learning_rate, args.schedule()[0]) == (1, 5e-5, 12_500_000)
