import gymnasium as gym
import pytest
from helpers import ddpg, main, refusal, train, weights
from toy_envs import Valve

from rl_utils import checkpoint


class Rig(Valve):
    """Only one can hold the hardware. It connects as it is made, or at its first reset."""

    holder = None

    def __init__(self, connects):
        if connects == "made":
            self._connect()

    def _connect(self):
        if Rig.holder not in (None, self):
            raise OSError("the rig is in use")
        Rig.holder = self

    def reset(self, **options):
        self._connect()
        return super().reset(**options)

    def close(self):
        Rig.holder = None if Rig.holder is self else Rig.holder


gym.register("Rig-v0", Rig, max_episode_steps=5)


@pytest.mark.parametrize("connects", ["made", "reset"])
def test_the_first_evaluation_says_how_to_go_on_and_loses_no_training(connects, capsys):
    flags = "--env-id", "Rig-v0", "--env-kwargs", f"connects={connects}"
    line = refusal(capsys, train, ddpg, *flags, "--eval-episodes", 2, "--eval-frequency", 50)
    assert "the rig is in use" in line
    assert line.endswith("--resume run --eval-episodes 0")
    assert checkpoint.load("run/checkpoint.zip")["step"] == 50
    main(ddpg, "--resume", "run", "--eval-episodes", 0)
    assert weights("run").equal(weights(train(ddpg, *flags, run_dir="whole")))

    assert "--eval-num-envs 1" in refusal(capsys, main, ddpg, "--evaluate", "run", "--eval-episodes", 2)
    main(ddpg, "--evaluate", "run", "--eval-episodes", 2, "--eval-num-envs", 1)
    assert "--num-envs 1" in refusal(capsys, train, ddpg, *flags, "--num-envs", 2, run_dir="two")
