"""Replaying a function as a CUDA graph, which launches all of its GPU kernels with one call from Python."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from rl_utils.errors import UserError

__all__ = ["CudaGraph"]

_WARM_UP_CALLS = 3  # Adam makes its moments, and cuDNN picks its kernels, in the first calls.


class _Capture(NamedTuple):
    graph: Any
    inputs: list[Any]  # The graph reads these tensors, and writes the tensors in `outputs`.
    outputs: Any


class CudaGraph:
    """Call this in place of `function`. The first calls run it, the next records its kernels, and the rest replay them.

    A replay runs no Python. So whatever changes from call to call must be a tensor among the arguments, and
    `function` may neither read a tensor's value nor branch on it. Each shape of the arguments gets its own graph.
    `optimizers` are the fused ones that `function` steps. Their learning rates may still be set as plain numbers.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device, *optimizers: torch.optim.Optimizer) -> None:
        self._cuda = torch.get_device_module(device)  # This is torch.cuda, or the tests' simulation of it.
        if not hasattr(self._cuda, "CUDAGraph"):
            raise UserError(f"CUDA graphs need a CUDA device, and this run is on {device}: add --no-cudagraphs")
        self._function = function
        self._device = device
        self._optimizers = optimizers
        self._stream = self._cuda.Stream(device)
        self._learning_rates = [torch.zeros((), device=device) for _ in self._groups()]
        self._calls: dict[tuple[Any, ...], int] = {}
        self._captures: dict[tuple[Any, ...], _Capture] = {}

    def __call__(self, *arguments: Any) -> Any:
        inputs, structure = pytree.tree_flatten(arguments)
        shapes = tuple(value.shape for value in inputs if isinstance(value, torch.Tensor))
        self._calls[shapes] = self._calls.get(shapes, 0) + 1
        if self._calls[shapes] <= _WARM_UP_CALLS:
            return self._warm_up(arguments)
        if shapes not in self._captures:
            self._captures[shapes] = self._capture(inputs, structure)
        capture = self._captures[shapes]
        for fixed, fresh in zip(capture.inputs, inputs, strict=True):
            if isinstance(fixed, torch.Tensor):
                fixed.copy_(fresh)
        for learning_rate, group in zip(self._learning_rates, self._groups(), strict=True):
            learning_rate.fill_(group["lr"])
        capture.graph.replay()
        # The next replay overwrites the outputs, so the caller gets copies.
        return pytree.tree_map_only(torch.Tensor, lambda output: output.detach().clone(), capture.outputs)

    def _groups(self) -> list[dict[str, Any]]:
        """Loading a checkpoint replaces an optimizer's groups, so they are looked up each time."""
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _warm_up(self, arguments: tuple[Any, ...]) -> Any:
        """A real call, on the stream that will be recorded, since libraries set up their workspaces by stream."""
        main_stream = self._cuda.current_stream(self._device)
        self._stream.wait_stream(main_stream)
        with self._cuda.stream(self._stream):
            outputs = self._function(*arguments)
        main_stream.wait_stream(self._stream)
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)

    def _capture(self, inputs: list[Any], structure: Any) -> _Capture:
        """Recording runs no kernel, so it changes no weight."""
        inputs = [value.clone() if isinstance(value, torch.Tensor) else value for value in inputs]
        # A Python number would be frozen into the graph. The optimizers get their numbers back afterwards,
        # so that a checkpoint is the same with and without graphs.
        groups = self._groups()
        settings = [{"lr": group["lr"], "capturable": group["capturable"]} for group in groups]
        for group, learning_rate in zip(groups, self._learning_rates, strict=True):
            group.update(lr=learning_rate, capturable=True)
        graph = self._cuda.CUDAGraph()
        try:
            with self._cuda.graph(graph, stream=self._stream):
                outputs = self._function(*pytree.tree_unflatten(inputs, structure))
        finally:
            for group, before in zip(groups, settings, strict=True):
                group.update(before)
        return _Capture(graph, inputs, pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, outputs))
