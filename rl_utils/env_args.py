"""The flags that say how any env is shown to a network, and the env that they make."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from rl_utils import atari, flags, inputs, pixels, robots
from rl_utils.envs import rendering
from rl_utils.errors import UserError
from rl_utils.flags.hints import flag_name

__all__ = ["AtariArgs", "EnvArgs", "make_inputs"]


@dataclass(kw_only=True)
class EnvArgs(flags.RunArgs):
    """For a script that takes any Gymnasium env. With the defaults, the network sees just what the env gives."""

    env_kwargs: flags.EnvKwargs = field(default_factory=dict)
    """keyword arguments for the env, as in size=5 name=maze"""
    observation_keys: flags.ForEnv[tuple[str, ...]] = ()
    """use only these parts of a Dict observation; a nested one is named like pixels/front"""
    observe_render: flags.ForEnv[bool] = False
    """learn from the image that the env renders, in place of its observation"""
    image_size: flags.ForEnv[flags.PictureSide | None] = None
    """shrink images, so that no side is longer than this"""
    grayscale: flags.ForEnv[bool] = False
    """turn colour images gray"""
    frame_stack: flags.ForEnv[flags.FrameStack] = 1
    """how many steps make one observation"""
    frame_skip: flags.FrameSkip = 1
    """how many times each action is repeated"""


@dataclass(kw_only=True)
class AtariArgs(EnvArgs):
    """For a script that gives Atari games their usual preprocessing, and takes other envs too."""

    frame_stack: flags.ForEnv[flags.FrameStack] = 4
    """how many frames make one observation; on any env but Atari's, the default is 1"""
    frame_skip: flags.FrameSkip = 4
    """how many emulator frames make one step, whatever the id's own skip is; on any other env, the default is 1"""
    sticky_actions: flags.ForEnv[flags.StickyActions] = None
    """the chance that Atari repeats an action; 0.25 if given without a value, and by default the env id's own"""
    cleanrl_frames: flags.CleanRLFrames[bool] = False
    """make Atari's frames as CleanRL's scripts do, for a model that was trained there"""
    sb3_frames: flags.SB3Frames[bool] = False
    """make and pad Atari's frames as SB3 does; a model from an SB3 .zip turns this on"""

    @classmethod
    def env_defaults(cls, env_id: str) -> dict[str, Any]:
        return {} if atari.is_game(env_id) else {"frame_stack": 1, "frame_skip": 1}

    def check(self) -> None:
        super().check()
        if self.evaluate:  # The env may yet come from the model.
            return
        if atari.is_game(self.env_id):
            unused, reason = ("observation_keys", "observe_render", "image_size"), "Atari's frames are 84x84 gray"
        else:
            unused, reason = ("sticky_actions", "cleanrl_frames", "sb3_frames"), f"{self.env_id} is no Atari game"
        for name in unused:
            if getattr(self, name) and self.resume is None:
                raise UserError(f"{flag_name(name)} would have no effect, since {reason}")


def make_inputs(
    env_id: str,
    render_mode: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    frame_stack: int | None = None,
    frame_skip: int | None = None,
    *,
    observation_keys: Sequence[str] = (),
    observe_render: bool = False,
    image_size: int | None = None,
    grayscale: bool = False,
) -> gym.Env:
    """Any env, as the flags of `EnvArgs` ask for it. It gives a dict, as `inputs.NamedInputs` describes."""
    env = robots.make(env_id, "rgb_array" if observe_render else render_mode, env_kwargs)
    try:
        if frame_skip is not None and frame_skip > 1:
            env = pixels.ActionRepeat(env, frame_skip)
        if observe_render:  # It comes after the repeat, since drawing is slow.
            env = inputs.RenderedObservation(env)
        if observe_render and render_mode == "human":
            env = gym.wrappers.HumanRendering(env)
        return inputs.NamedInputs(env, image_size, grayscale, frame_stack or 1, observation_keys)
    except UserError:
        rendering.close(env)
        raise
