"""A second torch device, named "fake", that computes on the CPU but is as strict as CUDA and MPS.

    @fake_device.isolated
    def test_dqn():
        with fake_device.counting() as traffic:
            train(dqn, "--device", "fake")
        assert traffic.waits < 100

A device cannot be taken out of torch again, so `isolated` runs the function in a fresh process. A fork of this one
would not do: on a machine with a GPU, autograd refuses to run in a fork of a process that has used it. Arguments are
pickled, and the folder and the environment carry over, but patches do not: the pixel scripts always get the toy env.
The result comes back, and an exception fails the test.

It refuses: tensors of both devices in one operation, other than 0-d ones and indices from the host; float64;
`.numpy()` without `force`; LSTM state that is not contiguous, and training an LSTM in eval mode; and fused Adam state
on another device or in another layout than its parameter. Like a real device it has its own random generator, so it
draws other numbers than the CPU, and a resume is exact only if that generator was saved.

It records and replays graphs as CUDA does: a replay runs no Python, and recording refuses to talk to the host or to
compile. After a first capture in inference mode, one outside it fails, as on torch 2.6 to 2.10.

`counting()` gives a `Traffic`, which says what crossed between host and device. No real GPU kernel runs, nothing is
asynchronous, and the way in is an experimental API of torch, so this shows what is sent and never how fast.
An operation takes some 50 microseconds, so keep runs short. An exception inside `backward()` aborts the process.
"""

import collections
import contextlib
import dataclasses
import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import traceback
import types
import weakref

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

from rl_utils.compressed_array import CompressedTensor
from rl_utils.compressed_array._torch import sending

NAME = "fake"
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


@dataclasses.dataclass
class Traffic:
    bytes_sent: int = 0  # from the host to the device
    copies: int = 0  # how many transfers those bytes took
    waits: int = 0  # .item(), .cpu(), `if tensor`, results whose shape depends on the data, and blocking uploads
    peak_bytes: int = 0  # the most memory that the device held, with what it held before the count began
    waited_for: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # waits by operation


_counts = []
_memory = {}  # the size of each live storage on the device, by its address
_generator = torch.Generator()
_pinned = weakref.WeakSet()  # storages
_in_inference_mode = []  # for each capture so far


@contextlib.contextmanager
def counting():
    """Yields a Traffic that counts until the block ends. Blocks may nest."""
    _counts.append(Traffic(peak_bytes=sum(_memory.values())))
    try:
        yield _counts[-1]
    finally:
        _counts.pop()


class _Backend(getattr(backend_registration, "_DummyBackendModule", object)):
    """What `torch.get_device_module("fake")` returns."""

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed + 1)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def synchronize(self, device=None):
        _count_wait("synchronize")

    def Stream(self, device):
        return types.SimpleNamespace(wait_stream=lambda other: None)

    current_stream = Stream

    def stream(self, stream):
        return contextlib.nullcontext()

    def CUDAGraph(self):
        return _Graph()

    @contextlib.contextmanager
    def graph(self, graph, stream):
        """The operations must run here to give tensors, so what they changed is put back."""
        generator_state = _generator.get_state()
        with _rules_of_capture(), counting() as traffic, graph:
            yield
        assert traffic.waits == traffic.copies == 0, f"a graph cannot hold this: {traffic}"
        for tensor, before in reversed(graph.overwritten):
            tensor.copy_(before)
        _generator.set_state(generator_state)


@contextlib.contextmanager
def _rules_of_capture():
    _in_inference_mode.append(torch.is_inference_mode_enabled())
    if _in_inference_mode[0] and not _in_inference_mode[-1]:
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed")
    with torch.compiler.set_stance("fail_on_recompile"):
        yield


def lend_graphs_to_the_cpu(monkeypatch):
    """torch.compile cannot trace this device. So the CPU gets captures with the same rules, and idle replays."""
    backend, graph = _Backend(), types.SimpleNamespace(replay=lambda: None)
    backend.CUDAGraph, backend.graph = lambda: graph, lambda graph, stream: _rules_of_capture()
    real_module = torch.get_device_module

    @functools.cache  # torch.compile expects this function to be a cached one, as torch's own is.
    def get_device_module(device):
        # A CUDA build of torch asks here whether CUDA is available, and if told so, looks for a driver.
        return backend if torch.device(device).type == "cpu" else real_module(device)

    monkeypatch.setattr(torch, "get_device_module", get_device_module)
    _in_inference_mode.clear()


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, operation._schema
        if operation.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return operation._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        for argument, value in zip(schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(t.host, t.host.clone()) for t in _leaves([value]) if isinstance(t, DeviceTensor)]
        result = operation(*args, **kwargs)
        if not operation.is_view and any(isinstance(leaf, DeviceTensor) for leaf in _leaves([*args, result])):
            self.operations.append((operation, args, kwargs, result))
        return result

    def replay(self):
        for operation, args, kwargs, recorded in self.operations:
            with torch.no_grad():
                result = operation(*args, **kwargs)
            for fixed, fresh in zip(_leaves([recorded]), _leaves([result]), strict=True):
                if isinstance(fixed, DeviceTensor) and fixed is not fresh:
                    fixed.host.copy_(fresh.host.clone())


class DeviceTensor(torch.Tensor):
    """Torch sees a tensor on the device, with no data. The values are in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype in (torch.float64, torch.complex128):
            raise TypeError("the device has no float64, as MPS has none")
        with torch.inference_mode(False):  # or a view of a parameter could not share its version counter
            layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
            tensor = cls._make_wrapper_subclass(cls, host.shape, device=f"{NAME}:0", **layout)
        tensor.host, storage = host, host.untyped_storage()
        if storage.nbytes() and storage.data_ptr() not in _memory:
            _memory[storage.data_ptr()] = storage.nbytes()
            weakref.finalize(storage, _memory.pop, storage.data_ptr())
            for traffic in _counts:
                traffic.peak_bytes = max(traffic.peak_bytes, sum(_memory.values()))
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):  # `Module.to` changes a parameter's layout this way.
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {NAME}:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    def __repr__(self):
        return f"DeviceTensor({self.host})"


class _Dispatcher(TorchDispatchMode):
    """Catches the operations that make a first tensor on the device, which no DeviceTensor takes part in."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _count_wait(name):
    for traffic in _counts:
        traffic.waits += 1
        traffic.waited_for[name] += 1


def _count_copy(tensor, is_blocking=True):
    """Unless it is from pinned memory and asked not to block, an upload waits for all that the device has queued."""
    if is_blocking or tensor.untyped_storage() not in _pinned:
        _count_wait("upload")
    for traffic in _counts:
        traffic.copies += 1
        traffic.bytes_sent += tensor.nbytes


def _leaves(arguments):
    """An operation's arguments nest one level at most. Torch's general `tree_leaves` would double a test's time."""
    return [leaf for item in arguments for leaf in (item if isinstance(item, list | tuple) else [item])]


def _map(function, value):
    if type(value) in (list, tuple):
        return type(value)([_map(function, item) for item in value])
    return function(value)


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.host if isinstance(value, DeviceTensor) else value


@contextlib.contextmanager
def _device_generator():
    host_state = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _check_fused_adam(args, from_host):
    if from_host:
        raise RuntimeError("fused Adam needs all its state on the device")
    for tensors in zip(*args[:4], strict=True):  # a parameter, its gradient and its two moments
        strides = {tuple(s for s, size in zip(t.host.stride(), t.shape, strict=True) if size > 1) for t in tensors}
        if len(strides) > 1:
            raise RuntimeError("fused Adam needs its state in the layout of its parameter")


def _run(operation, args, kwargs):
    leaves, family = _leaves((*args, *kwargs.values())), operation.overloadpacket
    if any(isinstance(leaf, CompressedTensor) for leaf in leaves):
        return NotImplemented  # It goes first, and then asks for operations on plain tensors.
    on_device = [leaf for leaf in leaves if isinstance(leaf, DeviceTensor)]
    from_host = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not isinstance(leaf, DeviceTensor)]
    named = [leaf.type == NAME for leaf in leaves if isinstance(leaf, torch.device)]
    if not on_device and not any(named):
        return operation(*args, **kwargs)
    # In inference mode, operations such as `to` and `item` arrive whole. Take them apart, as autograd does otherwise.
    if operation.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        with _Dispatcher():
            return operation._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    lands_on_device = isinstance(args[0], DeviceTensor) if family is aten.copy_ else all(named)
    if family in (aten.copy_, aten._to_copy):
        if not lands_on_device:
            _count_wait("copy to the host")
        elif from_host:
            is_blocking = not (args[2] if family is aten.copy_ and args[2:] else kwargs.get("non_blocking"))
            _count_copy(from_host[0], is_blocking)
    elif family is aten._fused_adam_:
        _check_fused_adam(args, from_host)
    elif on_device and not named:
        indices = args[1] if family in _INDEXING and isinstance(args[0], DeviceTensor) else []
        for tensor in from_host:
            if any(tensor is index for index in indices):
                _count_copy(tensor)
            elif tensor.dim() > 0 or (tensor is args[0] and family.__name__.endswith("_")):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got two")
        if family in _INDEXING:
            fills = family is not aten.index and not isinstance(args[2], DeviceTensor)  # `x[mask] = 0` needs no count
            waits = not fills and any(isinstance(i, DeviceTensor) and i.dtype == torch.bool for i in indices)
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if waits:
            _count_wait(family.__name__)

    is_random = lands_on_device and torch.Tag.nondeterministic_seeded in operation.tags
    with _device_generator() if is_random else contextlib.nullcontext():
        result = operation(*_map(_on_host, args), **{key: _map(_on_host, value) for key, value in kwargs.items()})
    given = {id(tensor.host): tensor for tensor in on_device}  # An in-place operation returns its argument.

    def wrap(value):
        if not (lands_on_device and isinstance(value, torch.Tensor)):
            return value
        return given[id(value)] if id(value) in given else DeviceTensor(value)

    return _map(wrap, result)


def _patch_constructor(name):
    """`torch.tensor` and its like copy their data with dispatch turned off, so build on the host and then move."""
    original = getattr(torch, name)

    def construct(data, *args, device=None, **options):
        if device is None or torch.device(device).type != NAME or isinstance(data, torch.Tensor):
            return original(data, *args, device=device, **options)
        needs_grad = options.pop("requires_grad", False)
        return original(data, *args, **options).to(device).requires_grad_(needs_grad)

    setattr(torch, name, construct)


def _patch_pinning():
    empty = torch.empty

    def empty_or_pinned(*args, pin_memory=False, **options):
        tensor = empty(*args, **options)
        if pin_memory:
            _pinned.add(tensor.untyped_storage())
        return tensor

    torch.empty = empty_or_pinned
    sending.PINNED_FOR.add(NAME)


def _patch_lstm():
    """Off the CPU, torch calls a fused LSTM kernel that the CPU lacks. Use its decomposition, with cuDNN's rules."""
    from torch._decomp.decompositions import lstm_impl

    original = torch._VF.lstm

    def lstm(inputs, state, weights, has_biases, layers, dropout, training, *options):
        if not isinstance(inputs, DeviceTensor):
            return original(inputs, state, weights, has_biases, layers, dropout, training, *options)
        if not all(part.is_contiguous() for part in state):
            raise RuntimeError("rnn: hx is not contiguous")
        if torch.is_grad_enabled() and weights[0].requires_grad and not training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return lstm_impl(inputs, state, weights, has_biases, layers, dropout, training, *options)

    torch._VF.lstm = lstm


@contextlib.contextmanager
def installed():
    """Adds the device to this process, for good. Use it directly only in a process of its own."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    _patch_constructor("tensor")
    _patch_constructor("as_tensor")
    _patch_lstm()
    _patch_pinning()
    with torch.autograd.set_multithreading_enabled(False), _Dispatcher():
        yield


def isolated(function):
    """Makes a test, or any top-level function with picklable arguments, run in a fresh process that has the device."""

    @functools.wraps(function)
    def in_child(*args, **kwargs):
        if sys.platform == "win32" or not hasattr(backend_registration, "_DummyBackendModule"):
            pytest.skip("the fake device needs a fork server, and a torch whose devices can be written in Python")
        # The server imports these once and computes nothing, so each process that it starts is both fresh and quick.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pytest", "torch._dynamo", "rl_utils.cli"])
        reader, writer = context.Pipe(duplex=False)
        order = writer, dict(os.environ), function.__module__, function.__name__, args, kwargs
        child = context.Process(target=_serve, args=order)
        child.start()
        writer.close()
        try:
            failure, result = reader.recv()
        except EOFError:
            child.join()
            failure = f"the process with the fake device died with status {child.exitcode}"
        finally:
            child.kill()
            child.join()
        if failure:
            pytest.fail(failure, pytrace=False)
        return result

    return in_child


def run_on(device, check, *arguments):
    """Calls `check(device, *arguments)`, in a fresh process if the device is the fake one."""
    (isolated(check) if device == NAME else check)(device, *arguments)


def _serve(pipe, environment, module, name, args, kwargs):
    os.environ.clear()
    os.environ.update(environment)
    try:
        function = inspect.unwrap(getattr(importlib.import_module(module), name))
        importlib.import_module("helpers").use_toy_pixels(pytest.MonkeyPatch())
        with installed():
            pipe.send((None, function(*args, **kwargs)))
    except BaseException:  # pytest's own failures and SystemExit are not Exceptions.
        pipe.send((traceback.format_exc(), None))
