"""Replaying a function as a CUDA graph, which launches all of its GPU kernels with one call from Python."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from rl_utils.errors import UserError

__all__ = ["CudaGraph"]

_WARM_UP_CALLS = 3  # Adam makes its moments, and cuDNN picks its kernels, in the first calls.


@dataclass
class _Case:
    """All that belongs to one shape of the arguments."""

    inputs: list[Any]  # The graph reads these tensors, and writes the tensors in `outputs`.
    calls: int = 0
    graph: Any = None
    outputs: Any = None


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
        self._cases: dict[tuple[Any, ...], _Case] = {}

    def __call__(self, *arguments: Any) -> Any:
        # A process's first capture makes tensors for the random generator. Made in inference mode, they would fail
        # every later capture outside it, up to torch 2.10. Leaving that mode turns gradients on, which is undone.
        needs_gradients = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(needs_gradients):
            outputs = self._run(arguments)
        # The next call overwrites the outputs, so the caller gets copies.
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, outputs)

    def _run(self, arguments: tuple[Any, ...]) -> Any:
        inputs, structure = pytree.tree_flatten(arguments)
        shapes = tuple(value.shape for value in inputs if isinstance(value, torch.Tensor))
        if shapes not in self._cases:
            self._cases[shapes] = _Case(pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, inputs))
        case = self._cases[shapes]
        case.calls += 1
        # The warm-up gets the very tensors that the capture will. Given others, such as views, torch.compile might
        # compile again in mid-capture, which it cannot.
        for index, fresh in enumerate(inputs):
            case.inputs[index] = case.inputs[index].copy_(fresh) if isinstance(fresh, torch.Tensor) else fresh
        if case.calls <= _WARM_UP_CALLS:
            return self._warm_up(pytree.tree_unflatten(case.inputs, structure))
        if case.graph is None:
            case.graph, case.outputs = self._capture(pytree.tree_unflatten(case.inputs, structure))
        for learning_rate, group in zip(self._learning_rates, self._groups(), strict=True):
            learning_rate.fill_(group["lr"])
        case.graph.replay()
        return case.outputs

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

    def _capture(self, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
        """The graph and its outputs. Recording runs no kernel, so it changes no weight."""
        # A Python number would be frozen into the graph. The optimizers get their numbers back afterwards,
        # so that a checkpoint is the same with and without graphs.
        groups = self._groups()
        settings = [{"lr": group["lr"], "capturable": group["capturable"]} for group in groups]
        for group, learning_rate in zip(groups, self._learning_rates, strict=True):
            group.update(lr=learning_rate, capturable=True)
        graph = self._cuda.CUDAGraph()
        try:
            with self._cuda.graph(graph, stream=self._stream):
                outputs = self._function(*arguments)
        finally:
            for group, before in zip(groups, settings, strict=True):
                group.update(before)
        return graph, pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)
