"""The Atari emulator, and the small wrappers that Gymnasium lacks. Each script's `make_env` chains them."""

import difflib
from typing import Any, SupportsFloat

import ale_py
import cv2
import gymnasium as gym
import numpy as np

from rl_utils.envs import making
from rl_utils.errors import UserError

__all__ = [
    "CleanRLFrames",
    "EpisodicLife",
    "FireOnReset",
    "FireToServe",
    "SB3Frames",
    "UnpooledFrames",
    "frames",
    "is_game",
    "make",
    "stack_shape",
]

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no banner for each emulator

_MAX_SERVES = 30  # in a row, each of which ends its episode

_Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]
_Reset = tuple[Any, dict[str, Any]]


def _games() -> list[str]:
    return [name for name, spec in gym.registry.items() if str(spec.entry_point).startswith("ale_py")]


def _name(env_id: str) -> str:
    return env_id.removeprefix("ale_py:")


def is_game(env_id: str) -> bool:
    """Whether the id is an Atari game's, such as PongNoFrameskip-v4, ALE/Pong-v5, ALE/Pong or ale_py:ALE/Pong-v5."""
    spec = gym.registry.get(_name(env_id)) or gym.registry.get(f"{_name(env_id)}-v5")
    spec = spec or gym.registry.get(f"{_name(env_id)}-v4")
    return spec is not None and str(spec.entry_point).startswith("ale_py")


def make(
    env_id: str,
    render_mode: str | None = None,
    sticky_actions: float | None = None,
    env_kwargs: dict[str, Any] | None = None,
) -> gym.Env:
    """The bare game, one emulator frame a step, whatever frame skip its id implies.

    `sticky_actions` is the chance that a frame repeats the last action; None keeps the id's own.
    """
    if not is_game(env_id):
        known = env_id in gym.registry or ":" in env_id
        close = [] if known else difflib.get_close_matches(env_id, _games(), n=2)
        raise UserError(
            f"--env-id {env_id!r} is {'not an Atari game' if known else 'unknown'}"
            + (f" (did you mean {' or '.join(close)}?)" if close else "")
            + "; choose <Game>NoFrameskip-v4 or ALE/<Game>-v5, such as PongNoFrameskip-v4. "
            "ppo_compressed.py learns in any env, and rlpd_continuous_compressed.py from a robot's data"
        )
    for name in {"frameskip", "obs_type"} & set(env_kwargs or ()):
        raise UserError(f"--env-kwargs {name} is set by the preprocessing: --frame-skip changes the length of a step")
    sticky: dict[str, Any] = {} if sticky_actions is None else {"repeat_action_probability": sticky_actions}
    # The frame wrappers read the screen themselves, so ask for the cheapest observation of the screen's size.
    options = {
        **(env_kwargs or {}),
        "frameskip": 1,
        "obs_type": "grayscale",
        "disable_env_checker": True,  # The checker reads the game's own screens, so they could not be skipped.
        **sticky,
    }
    env = making.make(_name(env_id), render_mode, options)
    if env.get_wrapper_attr("get_action_meanings")()[0] == "NOOP":
        return env
    # Backgammon and VideoCheckers have no NOOP among their own actions, and an episode starts with some.
    env.close()
    return making.make(_name(env_id), render_mode, options | {"full_action_space": True})


def frames(
    env: gym.Env, frame_skip: int, cleanrl_frames: bool | None = False, sb3_frames: bool | None = False
) -> gym.Env:
    """Gymnasium's `AtariPreprocessing`, or the same steps with the pixels rounded as that library rounds them."""
    if cleanrl_frames:
        return CleanRLFrames(env, frame_skip)
    if sb3_frames:
        return SB3Frames(env, frame_skip)
    return gym.wrappers.AtariPreprocessing(env, frame_skip=frame_skip)


def stack_shape(envs: Any, smallest_side: int = 36) -> tuple[int, ...]:
    """(frames, height, width). An env that a network for Atari cannot take is refused, with what to do about it.

    DQN's three convolutions leave nothing of an image with a side below 36.
    """
    space, actions = envs.single_observation_space, envs.single_action_space
    if not isinstance(actions, gym.spaces.Discrete):
        raise UserError(f"this script needs discrete actions, and the env has {actions}: use ppo_compressed.py")
    shape: tuple[int, ...] = tuple(space.shape or ())
    if len(shape) == 3 and min(shape[1:]) >= smallest_side:
        if space.dtype != np.uint8 and space.high.max() != 255:  # The network would divide them by 255 again.
            raise UserError(f"this script needs pixels from 0 to 255, and the env gives {space}: convert them to uint8")
        return shape
    if not isinstance(space, gym.spaces.Box):
        cure = "pick one image with gym.wrappers.TransformObservation"
    elif len(shape) < 2:
        cure = "draw the env with gym.wrappers.AddRenderObservation"
    elif len(shape) == 2:
        cure = "stack the frames with gym.wrappers.FrameStackObservation"
    elif len(shape) > 3 or shape[-1] <= 4 < shape[0]:
        cure = "put the colours last, and use gym.wrappers.GrayscaleObservation and then FrameStackObservation"
    else:
        cure = "enlarge the frames with gym.wrappers.ResizeObservation before they are stacked"
    raise UserError(
        f"this script needs observations of (frames, height, width), with sides of {smallest_side} or more, "
        f"and the env gives {shape or space}: in make_env, {cure}"
    )


def _emulator(env: gym.Env) -> Any:
    return env.get_wrapper_attr("ale")


def _has_fire(env: gym.Env) -> bool:
    return env.get_wrapper_attr("get_action_meanings")()[1] == "FIRE"


class EpisodicLife(gym.Wrapper):
    """Reports a lost life as a termination. The reset that follows lets the same game play on."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._ale = _emulator(env)
        self._paused_at: np.ndarray | None = None

    def step(self, action: Any) -> _Step:
        lives = self._ale.lives()
        observation, reward, terminated, truncated, info = self.env.step(action)
        # Some games show 0 lives for a while before they end: that is left to the game's own ending.
        life_lost = 0 < self._ale.lives() < lives
        self._paused_at = observation if life_lost and not (terminated or truncated) else None
        return observation, reward, terminated or life_lost, truncated, info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> _Reset:
        observation, self._paused_at = self._paused_at, None
        if observation is None or seed is not None:
            return self.env.reset(seed=seed, options=options)
        return observation, {}


class FireOnReset(gym.Wrapper):
    """Presses FIRE after each reset, in games that have it: some wait for it to serve the ball."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._has_fire = _has_fire(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> _Reset:
        observation, info = self.env.reset(seed=seed, options=options)
        if not self._has_fire:
            return observation, info
        for _attempt in range(_MAX_SERVES):
            observation, _, terminated, truncated, step_info = self.env.step(1)
            info = {**info, **step_info}  # if the game ended on this press, its score is in here
            if not (terminated or truncated):
                return observation, info
            self.env.reset(options=options)
        raise UserError("every episode ends on its first press of FIRE, so none can be played: raise its time limit")


class FireToServe(gym.Wrapper):
    """Makes the first action of each life FIRE, in games that have it. For envs whose episodes are whole games."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._ale, self._has_fire = _emulator(env), _has_fire(env)
        self._served_with: int | None = None  # lives

    def step(self, action: Any) -> _Step:
        lives, before = self._ale.lives(), self._served_with
        self._served_with = lives
        return self.env.step(1 if self._has_fire and (before is None or lives < before) else action)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> _Reset:
        self._served_with = None
        return self.env.reset(seed=seed, options=options)


class _ColourFrames(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Like `AtariPreprocessing` (up to 30 no-ops, 4 frames a step, 84x84 gray), but from the colour screen.

    SB3 and CleanRL repeat an action 4 times on top of the env id's own skip, so on ALE/Pong-v5 they pool screens 12
    and 16 of a step. Likewise, a `frame_skip` that is a multiple of 4 looks at only four evenly spaced screens.
    """

    def __init__(self, env: gym.Env, frame_skip: int = 4) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, frame_skip=frame_skip)  # for a dataset's origin
        super().__init__(env)
        self._frame_skip = frame_skip
        self._gap = frame_skip // 4 if frame_skip % 4 == 0 else 1  # between two screens
        self._ale = _emulator(env)
        self.observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8)

    def _observe(self, screens: list[np.ndarray]) -> np.ndarray:
        raise NotImplementedError

    def step(self, action: Any) -> _Step:
        total, screens = 0.0, []
        for frame in range(1, self._frame_skip + 1):
            _, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if frame % self._gap == 0 or terminated or truncated:
                screens.append(self._ale.getScreenRGB())
            if terminated or truncated:
                break
        return self._observe(screens), total, terminated, truncated, info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> _Reset:
        _, info = self.env.reset(seed=seed, options=options)
        for _ in range(self._gap * self.np_random.integers(1, 31)):
            self.env.step(0)
        return self._observe([self._ale.getScreenRGB()]), info


def shrink(screen: np.ndarray) -> np.ndarray:
    """A raw screen, colour or gray, as an 84x84 gray frame. Envs and datasets both use this."""
    small = cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(small, cv2.COLOR_RGB2GRAY) if small.ndim == 3 else small


class CleanRLFrames(_ColourFrames):
    """Frames as CleanRL's scripts make them, on the Gymnasium 0.29 that it pins: pooled, resized, and then grayed."""

    def _observe(self, screens: list[np.ndarray]) -> np.ndarray:
        return shrink(np.max(screens[-2:], axis=0))


class SB3Frames(_ColourFrames):
    """Frames as SB3's `make_atari_env` makes them: pooled, grayed, and then resized."""

    def _observe(self, screens: list[np.ndarray]) -> np.ndarray:
        gray = cv2.cvtColor(np.max(screens[-2:], axis=0), cv2.COLOR_RGB2GRAY)
        return cv2.resize(gray, (84, 84), interpolation=cv2.INTER_AREA)


class UnpooledFrames(_ColourFrames):
    """Frames as they come out of a dataset of raw screens: each step's last, without max-pooling."""

    def _observe(self, screens: list[np.ndarray]) -> np.ndarray:
        return shrink(screens[-1])
