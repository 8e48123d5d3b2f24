"""The order in which flags are settled, and the roles that are written on them."""

import dataclasses
from dataclasses import dataclass

import pytest
from helpers import dqn, il, rainbow, rnnsac

from rl_utils import cli, flags
from rl_utils.flags.hints import flag_name

PRESET = rainbow.Args(preset="atari100k")


@pytest.mark.parametrize("count", range(len(rainbow.ATARI_100K) + 1))
def test_a_preset_applies_however_many_flags_are_given_beside_it(count):
    names = list(rainbow.ATARI_100K)[:count]
    for source in (PRESET, rainbow.Args()):  # first the preset's own values, and then the defaults that it replaces
        given = {name: getattr(source, name) for name in names}
        words = [word for name, value in given.items() for word in (flag_name(name), str(value))]
        expected = dataclasses.asdict(PRESET) | given
        for args in (
            cli.parse(rainbow.Args, [*words, "--preset=atari100k"]),
            rainbow.Args(preset="atari100k", **given),
            dataclasses.replace(PRESET, **given),
        ):
            assert dataclasses.asdict(args) == dataclasses.asdict(dataclasses.replace(args)) == expected


def test_a_preset_can_be_added_to_a_copy_and_taken_back_on_the_command_line():
    assert dataclasses.replace(rainbow.Args(n_step=5), preset="atari100k") == dataclasses.replace(PRESET, n_step=5)
    assert cli.parse(rainbow.Args, ["--preset", "atari100k", "--preset", "None"]) == rainbow.Args()
    with pytest.raises(SystemExit):
        cli.parse(rainbow.Args, ["--preset", "atari"])


def test_the_flags_of_each_role_come_from_the_annotations():
    of_any_env = (
        "env_kwargs",
        "observation_keys",
        "observe_render",
        "image_size",
        "grayscale",
        "frame_stack",
        "frame_skip",
    )
    assert dqn.Args.env_flags == (*of_any_env, "sticky_actions", "cleanrl_frames", "sb3_frames")
    assert {"log_dataset", "compile", "total_timesteps"} < set(dqn.Args.free_on_resume)
    assert dqn.Args.library_frames == il.Args.library_frames == {"CleanRL": "cleanrl_frames", "SB3": "sb3_frames"}
    assert rainbow.Args.network_flags == ("encoder", "hidden_size", "n_atoms", "v_min", "v_max")
    assert "stop_return" in rnnsac.Args.free_on_resume and rnnsac.Args.library_frames == {}


def test_a_subclass_adds_to_the_roles():
    @dataclass(kw_only=True)
    class Args(dqn.Args):
        frame_stack: int = 2  # It keeps its role.
        zoom: flags.ForEnv[float] = 1.0
        depth: flags.ForNetwork[flags.PositiveInt] = 0

    assert Args.env_flags == (*dqn.Args.env_flags, "zoom") and Args.network_flags == ("depth",)
    with pytest.raises(ValueError, match="--depth must be 1 or more"):
        Args().check()
