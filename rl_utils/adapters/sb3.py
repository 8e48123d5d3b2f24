"""Any buffer of Stable-Baselines3 or CleanRL, with its images compressed. Neither is imported: you pass its class.

DQN("CnnPolicy", env, replay_buffer_class=compressed(ReplayBuffer))
PPO("CnnPolicy", env, rollout_buffer_class=compressed(RolloutBuffer))
"""

import copy
import copyreg
import functools
import operator
import pydoc
import sys
from abc import ABCMeta
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

import gymnasium as gym
import numpy as np

from rl_utils.adapters._common import Options, cannot_serve, copy_rows, options
from rl_utils.compressed_array import CompressedArray
from rl_utils.errors import UserError

__all__ = ["compressed"]

_Buffer = TypeVar("_Buffer", bound=type)
_HOST = "stable_baselines3"
_PLAIN = "observations"  # the key of an observation that is no Dict
_TINY = (1,)  # the shape that the host library allocates in place of an image's, until we replace that array
_COLUMNS = ("observations", "next_observations")


def compressed(buffer_class: _Buffer, *, pictures: str | Iterable[str] | None = None, codec: str = "auto") -> _Buffer:
    """A subclass of a replay or rollout buffer of SB3's or CleanRL's, or of your own subclass of one.

    pictures: the keys of a Dict to compress, or "observations" for a Box. By default they are found by their shapes.
    For n-step returns, pass `compressed(NStepReplayBuffer)` and `replay_buffer_kwargs={"n_steps": 3, "gamma": 0.99}`.
    """
    return _subclass(buffer_class, options(pictures, codec))


@functools.cache
def _subclass(buffer_class: Any, chosen: Options) -> Any:
    lineage = getattr(buffer_class, "__mro__", ())
    kinds = {"ReplayBuffer": _Replay, "RolloutBuffer": _Rollout}
    roots = [base for base in lineage if base.__name__ in kinds and base.__base__.__name__ == "BaseBuffer"]
    if not roots:
        raise UserError(
            f"compressed() takes SB3's ReplayBuffer or RolloutBuffer, CleanRL's, or a subclass, not {buffer_class!r}"
        )
    if issubclass(buffer_class, _Images):
        raise UserError(f"{buffer_class.__name__} is compressed already")
    sb3_classes = [base for base in lineage if base.__module__ == f"{_HOST}.common.buffers"]
    if sb3_classes and not sys.modules[_HOST].__version__.startswith("2."):
        raise UserError(cannot_serve(_HOST, "only its version 2 lays out its buffers so"))

    # Our layer goes right above the library's own class, so that a user's subclass finds the real shapes and arrays.
    host_class = (sb3_classes or roots)[0]
    name = f"Compressed{buffer_class.__name__}"
    layer = type(name, (kinds[roots[0].__name__], host_class), {})
    parents = (layer,) if buffer_class is host_class else (buffer_class, layer)
    made = _CompressedClass(name, parents, {"_options": chosen, "_made_from": buffer_class, "__module__": __name__})
    # SB3 pickles the class into a model's zip. It goes through `_reduce_class` only if it can be found by its name.
    made.__qualname__ = f"{name}_{id(made):x}"
    globals()[made.__qualname__] = made
    return made


class _CompressedClass(ABCMeta):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        buffer = super().__call__(*arguments, **keywords)
        model = sys._getframe(1).f_locals.get("self")  # SB3 tells a buffer class nothing of the model's n_steps.
        if getattr(model, "replay_buffer_class", None) is cls and getattr(model, "n_steps", 1) > 1:
            wanted = model.n_steps, model.gamma  # type: ignore[union-attr]
            if (getattr(buffer, "n_steps", 1), getattr(buffer, "gamma", None)) != wanted:
                raise UserError(f"SB3 does not pass n_steps={wanted[0]} on to a buffer class: {_n_step_line(*wanted)}")
        return buffer


def _n_step_line(n_steps: Any, gamma: Any) -> str:
    settings = f'{{"n_steps": {n_steps}, "gamma": {gamma}}}'
    return f"write replay_buffer_class=compressed(NStepReplayBuffer), replay_buffer_kwargs={settings}"


class _Call:
    """It is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def _reduce_class(cls: Any) -> Any:
    """The pickle names only the standard library. It gives this class where we are installed, and else the plain one.

    getattr(pydoc.locate("rl_utils.adapters.sb3"), "_class_from", operator.itemgetter(0))(recipe)
    """
    if "_made_from" not in vars(cls):  # A user's subclass of a compressed class has a name of its own.
        return cls.__qualname__
    recipe = cls._made_from, cls._options.pictures, cls._options.codec
    make = _Call(getattr, _Call(pydoc.locate, __name__), "_class_from", operator.itemgetter(0))
    return operator.methodcaller("__call__", recipe), (make,)


copyreg.pickle(_CompressedClass, _reduce_class)


def _class_from(recipe: tuple[type, Any, str]) -> Any:
    buffer_class, pictures, codec = recipe
    return compressed(buffer_class, pictures=pictures, codec=codec)


def _empty_buffer(buffer_class: type, pictures: Any, codec: str) -> Any:
    """A pickled buffer names this function, so it fails where we are not installed."""
    return object.__new__(_class_from((buffer_class, pictures, codec)))


class _Images:
    _options: ClassVar[Options]

    @classmethod
    def from_plain(cls: Any, buffer: Any) -> Any:
        """A compressed copy of a plain buffer, such as the one that `model.load_replay_buffer` has just read."""
        if not isinstance(buffer, cls._made_from):
            raise UserError(f"this takes a {cls._made_from.__name__}, not a {type(buffer).__name__}")
        made: list[CompressedArray] = []
        images = (ours := object.__new__(cls))._find_images(buffer.observation_space)

        def compress(key: str, array: Any) -> Any:
            if key not in images:
                return array.copy()
            shape = images[key].shape
            made.append(cls._options.zeros(array.shape[: -len(shape)], shape, array.dtype, beside=made))
            copy_rows(array, made[-1])
            return made[-1]

        vars(ours).update(_copied_attributes(buffer, compress))
        return ours

    def to_plain(self: Any) -> Any:
        """A copy of the host library's own class, with the images decoded. Its pickle needs nothing of ours."""
        plain = object.__new__(self._made_from)
        vars(plain).update(_copied_attributes(self, lambda key, array: np.array(array)))
        del plain._picture_shapes
        return plain

    def to_torch(self: Any, array: np.ndarray, copy: bool = True) -> Any:
        """A batch of images has just been decoded, so SB3's second copy of it is spared."""
        is_decoded = array.shape[1:] in self._picture_shapes and array.flags.writeable
        return super().to_torch(array, copy=copy and not is_decoded)  # type: ignore[misc]

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        if "_made_from" not in vars(type(self)):  # A user's subclass of a compressed class has a name of its own.
            return super().__reduce_ex__(protocol)
        return _empty_buffer, (self._made_from, self._options.pictures, self._options.codec), self.__getstate__()

    def _find_images(self, space: gym.Space) -> dict[str, Any]:
        """The Box of each image, by its key."""
        parts = dict(space.items()) if isinstance(space, gym.spaces.Dict) else {_PLAIN: space}
        self._options.check_names([(key,) for key in parts])
        boxes = {key: part for key, part in parts.items() if isinstance(part, gym.spaces.Box)}
        found = {key: box for key, box in boxes.items() if self._options.is_image((key,), box.shape, box.dtype)}
        self._picture_shapes = [box.shape for box in found.values()]  # Pickles hold it under this name.
        return found

    def _install(self: Any, images: dict[str, Any], *attributes: str) -> None:
        """Give the images their real shapes, and put compressed arrays in place of the host library's tiny ones."""
        made: list[CompressedArray] = []
        for key, box in images.items():
            is_dict = isinstance(self.obs_shape, dict)
            self.obs_shape = self.obs_shape | {key: box.shape} if is_dict else box.shape
            for name in attributes:
                holder, entry = (getattr(self, name), key) if is_dict else (vars(self), name)
                tiny = holder[entry]  # Its dtype is the library's choice: some keep a rollout as float32.
                made.append(self._options.zeros(tiny.shape[:-1], box.shape, tiny.dtype, beside=made))
                holder[entry] = made[-1]


def _copied_attributes(buffer: Any, convert: Callable[[str, Any], Any]) -> dict[str, Any]:
    """A buffer's attributes, with each array of observations put through `convert(key, array)`."""
    copied = {}
    for name, value in vars(buffer).items():
        if name in _COLUMNS and isinstance(value, dict):
            copied[name] = {key: convert(key, array) for key, array in value.items()}
        elif name in _COLUMNS and value is not None:
            copied[name] = convert(_PLAIN, value)
        else:
            copied[name] = value if name == "env" else copy.deepcopy(value)  # HER's buffer holds the live env.
    return copied


class _Replay(_Images):
    def __init__(self: Any, buffer_size: int, observation_space: gym.Space, *arguments: Any, **keywords: Any) -> None:
        if "n_steps" in keywords and "NStepReplayBuffer" not in (base.__name__ for base in type(self).__mro__):
            line = _n_step_line(keywords["n_steps"], keywords.get("gamma", 0.99))
            raise UserError(f"{type(self).__name__} has no n-step returns: {line}")
        images = self._find_images(observation_space)
        tiny = {key: gym.spaces.Box(0, 1, _TINY, box.dtype) for key, box in images.items()}
        shown = tiny.get(_PLAIN, observation_space)
        if isinstance(observation_space, gym.spaces.Dict):
            shown = gym.spaces.Dict([(key, tiny.get(key, part)) for key, part in observation_space.items()])
        super().__init__(buffer_size, shown, *arguments, **keywords)  # type: ignore[call-arg]
        self.observation_space = observation_space
        self._install(images, *_COLUMNS[: 1 if self.optimize_memory_usage else 2])


class _Rollout(_Images):
    def reset(self: Any) -> None:
        """The host library allocates each rollout afresh, here."""
        images = self._find_images(self.observation_space)
        for key in images:
            self.obs_shape = self.obs_shape | {key: _TINY} if isinstance(self.obs_shape, dict) else _TINY
        super().reset()  # type: ignore[misc]
        self._install(images, "observations")
