"""Running every public method of a host's buffer class on the plain buffer and on ours."""

import copy
import dataclasses
import inspect
import os
import random
import tempfile

import numpy as np
import torch


def as_data(value):
    """Anything that a host returns, as dicts and lists of arrays. Other objects are known only by their kind."""
    if isinstance(value, torch.Tensor):
        return ["tensor", str(value.dtype), np.array(value.numpy(force=True))]
    if isinstance(value, np.ndarray) or type(value).__name__ == "CompressedArray":
        return [as_data(item) for item in value] if value.dtype == object else [str(value.dtype), np.array(value)]
    if isinstance(value, None | bool | int | float | str | np.generic):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: as_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "items"):
        return {key: as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or inspect.isgenerator(value):
        return [as_data(item) for item in value]
    return "an object"


def public_names(cls):
    return [name for name in dir(cls) if not name.startswith("_")]


def outcome(make, name, calls, contents):
    """What the method returns or raises, and what the buffer holds afterwards."""
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        buffer = make()
        try:
            if name in calls:
                result = calls[name](buffer)
            elif callable(result := getattr(buffer, name)) and inspect.isroutine(result):
                # A method that needs arguments must be given some, so one that the host has gained fails here.
                inspect.signature(result).bind()
                result = result()
            result = copy.deepcopy(as_data(result))
        except (NotImplementedError, RuntimeError) as error:
            result = f"raises {type(error).__name__}"
        try:
            return result, as_data(contents(buffer))
        finally:
            os.chdir(before)


def compare(make_plain, make_ours, name, calls, contents):
    """Returns whether the method raised on both."""
    expected, found = (outcome(make, name, calls, contents) for make in (make_plain, make_ours))
    np.testing.assert_equal(found, expected, err_msg=name)
    return isinstance(expected[0], str) and expected[0].startswith("raises")


def compare_all(make_plain, make_ours, calls, contents):
    """Returns the names of the methods that raise on both."""
    names = public_names(type(make_plain()))
    return {name for name in names if compare(make_plain, make_ours, name, calls, contents)}
