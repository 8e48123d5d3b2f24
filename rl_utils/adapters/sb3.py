"""Any buffer of Stable-Baselines3, with its pictures compressed. SB3 is not imported: you pass its class.

DQN("CnnPolicy", env, replay_buffer_class=compressed(ReplayBuffer))
PPO("CnnPolicy", env, rollout_buffer_class=compressed(RolloutBuffer))
"""

import functools
import sys
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

import gymnasium as gym
import numpy as np

from rl_utils.adapters._common import Options, cannot_serve, options
from rl_utils.compressed_array import CompressedArray
from rl_utils.compressed_array._pool import CodecName
from rl_utils.errors import UserError

__all__ = ["compressed"]

_Buffer = TypeVar("_Buffer", bound=type)
_HOST = "stable_baselines3"
_PLAIN = "observations"  # the key of an observation that is no Dict
_STAND_IN = (1,)  # the shape that SB3 is shown in place of a picture's, so that it allocates next to nothing
_N_STEP_HINT = 'pass compressed(NStepReplayBuffer), with replay_buffer_kwargs={"n_steps": ..., "gamma": ...}'


def compressed(
    buffer_class: _Buffer, *, pictures: str | Iterable[str] | None = None, codec: CodecName = "auto"
) -> _Buffer:
    """A subclass of one of SB3's replay or rollout buffers, or of your own subclass of one.

    pictures: the keys of a Dict to compress, or "observations" for a Box. By default they are found by their shapes.
    For n-step returns, pass `compressed(NStepReplayBuffer)` and `replay_buffer_kwargs={"n_steps": 3, "gamma": 0.99}`.
    """
    return _subclass(buffer_class, options(pictures, codec))


@functools.cache
def _subclass(buffer_class: Any, chosen: Options) -> Any:
    bases = [base for base in getattr(buffer_class, "__mro__", ()) if base.__module__ == f"{_HOST}.common.buffers"]
    kinds = {"ReplayBuffer": _Replay, "RolloutBuffer": _Rollout}
    kind = next((kinds[base.__name__] for base in bases if base.__name__ in kinds), None)
    if kind is None:
        raise UserError(f"compressed() takes SB3's ReplayBuffer or RolloutBuffer, or a subclass, not {buffer_class!r}")
    if issubclass(buffer_class, _Pictures):
        raise UserError(f"{buffer_class.__name__} is compressed already")
    version = tuple(map(int, sys.modules[_HOST].__version__.split(".")[:2]))
    if version[0] != 2:
        raise UserError(cannot_serve(_HOST, "only its version 2 lays out its buffers so"))
    if (2, 7) <= version < (2, 9) and kind is _Replay and not _is_n_step(buffer_class):  # From 2.9 on, SB3 warns.
        warnings.warn(f"this SB3 ignores n_steps beside a replay_buffer_class: {_N_STEP_HINT}", stacklevel=3)

    # Our layer goes right above SB3's own class, so that a user's subclass finds the real shapes and arrays.
    name = f"Compressed{buffer_class.__name__}"
    layer = type(name, (kind, bases[0]), {})
    parents = (layer,) if buffer_class is bases[0] else (buffer_class, layer)
    return type(name, parents, {"_options": chosen, "_made_from": buffer_class, "__module__": __name__})


def _is_n_step(buffer_class: type) -> bool:
    return any(base.__name__ == "NStepReplayBuffer" for base in buffer_class.__mro__)


def _empty_buffer(buffer_class: type, pictures: Any, codec: CodecName) -> Any:
    """Pickles name this function, since a class that was made in a function has no name to be found by."""
    return object.__new__(compressed(buffer_class, pictures=pictures, codec=codec))


class _Pictures:
    _options: ClassVar[Options]

    def to_torch(self: Any, array: np.ndarray, copy: bool = True) -> Any:
        """A batch of pictures has just been decoded, so SB3's second copy of it is spared."""
        is_decoded = array.shape[1:] in self._picture_shapes and array.flags.writeable
        return super().to_torch(array, copy=copy and not is_decoded)  # type: ignore[misc]

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        if "_made_from" not in vars(type(self)):  # A user's subclass of a compressed class has a name of its own.
            return super().__reduce_ex__(protocol)
        return _empty_buffer, (self._made_from, self._options.pictures, self._options.codec), self.__getstate__()

    def _find_pictures(self, space: gym.Space) -> dict[str, Any]:
        """The Box of each picture, by its key."""
        parts = dict(space.items()) if isinstance(space, gym.spaces.Dict) else {_PLAIN: space}
        self._options.check_names([(key,) for key in parts])
        boxes = {key: part for key, part in parts.items() if isinstance(part, gym.spaces.Box)}
        found = {key: box for key, box in boxes.items() if self._options.is_picture((key,), box.shape, box.dtype)}
        self._picture_shapes = [box.shape for box in found.values()]
        return found

    def _install(self: Any, pictures: dict[str, Any], *attributes: str) -> None:
        """Give the pictures their real shapes, and put compressed arrays where SB3 has allocated stand-ins."""
        made: list[CompressedArray] = []
        for key, box in pictures.items():
            is_dict = isinstance(self.obs_shape, dict)
            self.obs_shape = self.obs_shape | {key: box.shape} if is_dict else box.shape
            for name in attributes:
                made.append(self._options.zeros((self.buffer_size, self.n_envs), box.shape, box.dtype, beside=made))
                holder, entry = (getattr(self, name), key) if is_dict else (vars(self), name)
                holder[entry] = made[-1]


class _Replay(_Pictures):
    def __init__(self: Any, buffer_size: int, observation_space: gym.Space, *arguments: Any, **keywords: Any) -> None:
        if "n_steps" in keywords and not _is_n_step(type(self)):
            raise UserError(f"{type(self).__name__} has no n-step returns: {_N_STEP_HINT}")
        pictures = self._find_pictures(observation_space)
        stand_in = gym.spaces.Box(0, 1, _STAND_IN)
        shown: gym.Space = stand_in if pictures else observation_space
        if isinstance(observation_space, gym.spaces.Dict):
            shown = gym.spaces.Dict(
                [(key, stand_in if key in pictures else part) for key, part in observation_space.items()]
            )
        super().__init__(buffer_size, shown, *arguments, **keywords)  # type: ignore[call-arg]
        self.observation_space = observation_space
        self._install(pictures, "observations", *([] if self.optimize_memory_usage else ["next_observations"]))


class _Rollout(_Pictures):
    def reset(self: Any) -> None:
        """SB3 allocates each rollout afresh, here."""
        pictures = self._find_pictures(self.observation_space)
        for key in pictures:
            self.obs_shape = self.obs_shape | {key: _STAND_IN} if isinstance(self.obs_shape, dict) else _STAND_IN
        super().reset()  # type: ignore[misc]
        self._install(pictures, "observations")
