"""A stand-in for a CUDA device, so that the GPU's code paths run where there is none.

A tensor "on the GPU" is a CPU tensor whose storage carries a mark. It reports `cuda` as its device, and an
operation that CUDA would refuse raises. Each launch, and each place where the host would wait for the GPU,
is noted. Autograd's own launches are out of sight.

This is not a GPU. It cannot show a race between streams, a fault in NCCL, in CUDA's sharing of memory
or in DGL's CUDA kernels, fused Adam, CUDA's autocast rules, memory use or speed.
"""

import math
import os
import re
import sys
import tempfile
import threading
import traceback
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch._dynamo  # Adam imports it, and it must see torch's own functions
import torch.distributed as dist
from torch.multiprocessing import reductions
from torch.overrides import TorchFunctionMode

HOST = torch.device("cpu")

# These return a value, or a size that depends on values, so the host waits for them.
_READS_BACK = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
_READS_BACK |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
# CUDA lets these take host tensors beside device ones.
_MAY_MIX = {"copy_", "lstm", "_has_compatible_shallow_copy_type", "__set__"}
_fused = threading.local()  # Adam's many operations here are one launch on a GPU


def _tensors(*values):
    """The tensors among the values, at any depth of lists, tuples and dicts."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += _tensors(*value)
        elif isinstance(value, dict):
            tensors += _tensors(*value.values())
    return tensors


def _is_marked(tensor):
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "simulated_gpu")


def _mark(tensor):
    tensor.untyped_storage().simulated_gpu = True


def _names_a_device(value):
    return isinstance(value, str | torch.device)


class _Stream:
    """Also an event. Everything has run by the time that it returns, so there is nothing to wait for."""

    def __init__(self, device=None):
        self.device = device

    def synchronize(self):
        pass

    def record_event(self):
        return self


class Note(NamedTuple):
    place: str  # "file:line operation"
    is_prefetched: bool  # or else on the training thread


def _note(notes, operation):
    for frame, line in traceback.walk_stack(sys._getframe()):
        if f"{os.sep}dist_gnn{os.sep}" in (file := frame.f_code.co_filename):
            is_prefetched = threading.current_thread().name.startswith("prefetch")
            return notes.append(Note(f"{os.path.basename(file)}:{line} {operation}", is_prefetched))


class SimulatedGpu:
    def __init__(self):
        self.device = torch.device("cuda", 0)
        self.has_links = True  # between its GPUs
        self.waits = []
        self.launches = []  # operations that write on the GPU, uploads included

    def note_wait(self, operation):
        _note(self.waits, operation)

    def note_launch(self, operation):
        if not getattr(_fused, "is_running", False):
            _note(self.launches, operation)

    def set_device(self, device):
        self.device = device


class _Rules(TorchFunctionMode):
    """Sees every torch call of one thread."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, *args)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        inputs = _tensors(args, kwargs)
        on_gpu = any(map(_is_marked, inputs))
        if on_gpu:
            self._check(name, inputs, args, kwargs)
        if kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = HOST
            if on_gpu and name in ("tensor", "as_tensor"):
                self._gpu.note_wait("copy")
        kwargs.pop("pin_memory", None)
        result = function(*args, **kwargs)
        if not on_gpu:
            return result
        outputs = _tensors(result)
        is_new = not all(map(_is_marked, outputs)) and "empty" not in name
        if is_new or "out" in kwargs or re.search("[^_]_$|^__(i[a-z]+|setitem)__$", name):
            self._gpu.note_launch(name)
        if name not in ("copy_", "__setitem__"):
            for tensor in outputs:
                if not any(tensor is given for given in inputs):
                    _mark(tensor)
        return result

    def _attribute(self, getter, tensor):
        answers = {"device": self._gpu.device, "is_cuda": True, "is_cpu": False}
        name = getattr(getter.__self__, "__name__", "")
        if name == "grad" and _is_marked(tensor) and getter(tensor) is not None:
            _mark(getter(tensor))  # autograd made it out of our sight
        return answers[name] if name in answers and _is_marked(tensor) else getter(tensor)

    def _move(self, name, tensor, *args, device=None, **kwargs):
        if args and (args[0] is None or _names_a_device(args[0])):
            device, args = args[0], args[1:]
        device = device if name == "to" else name
        was_on_gpu = _is_marked(tensor)
        to_gpu = was_on_gpu if device is None else torch.device(device).type == "cuda"
        if args and isinstance(args[0], torch.Tensor):
            to_gpu, args = _is_marked(args[0]), (args[0].dtype, *args[1:])
        result = tensor.to(HOST, *args, **kwargs)
        if to_gpu != was_on_gpu:
            result = result.clone()
            if not kwargs.get("non_blocking"):
                self._gpu.note_wait("copy")
            elif not to_gpu:
                raise RuntimeError("A non-blocking copy to the host may be read before it has arrived.")
        if to_gpu and not _is_marked(result):
            self._gpu.note_launch(name)
            _mark(result)
        return result

    def _check(self, name, inputs, args, kwargs):
        if name in ("numpy", "__array__"):
            raise TypeError("A CUDA tensor cannot become a NumPy array.")
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(name, *args)
            return
        mixes = any(tensor.dim() and not _is_marked(tensor) for tensor in inputs)
        if mixes and name not in _MAY_MIX:
            raise RuntimeError(f"{name} was given tensors on two devices.")
        if name in _READS_BACK or (name == "repeat_interleave" and "output_size" not in kwargs):
            self._gpu.note_wait(name)
        elif mixes and name == "copy_" and not kwargs.get("non_blocking"):
            self._gpu.note_wait("copy")

    def _check_indexing(self, name, tensor, index, value=None):
        indices = _tensors(index)
        if not _is_marked(tensor) and any(part.dim() and _is_marked(part) for part in indices):
            raise RuntimeError("A host tensor was indexed with a CUDA tensor: two devices.")
        is_tensor = isinstance(value, torch.Tensor)
        value_apart = name == "__setitem__" and not (is_tensor and _is_marked(value) == _is_marked(tensor))
        if indices and value_apart and is_tensor and value.dim():
            raise RuntimeError("An indexed assignment was given tensors on two devices.")
        sized_by_values = any(part.dtype == torch.bool or not _is_marked(part) for part in indices)
        if sized_by_values or (value_apart and (indices or is_tensor)):
            self._gpu.note_wait(name)


def _cuda_functions(gpu):
    def nothing(*_):
        return None

    return {
        "is_available": lambda: True,
        "device_count": lambda: 8,
        "current_device": lambda: gpu.device.index,
        "set_device": gpu.set_device,
        "get_device_name": lambda _: "simulated GPU",
        "get_device_capability": lambda _: (9, 0),
        "mem_get_info": lambda _: (16 << 30, 16 << 30),
        "max_memory_reserved": lambda _: 0,
        "can_device_access_peer": lambda *_: gpu.has_links,
        "Stream": _Stream,
        "Event": _Stream,
        "current_stream": _Stream,
        **dict.fromkeys(["set_stream", "synchronize", "manual_seed", "_lazy_init"], nothing),
    }


def _rebuild_cuda_tensor(storage_device, path, shape, dtype):
    tensor = torch.from_file(path, shared=True, size=math.prod(shape), dtype=dtype).view(shape)
    _mark(tensor)
    return tensor


def _reduce_tensor(tensor):
    """In place of CUDA's handle: the tensor moves into a file, which other processes map."""
    assert _is_marked(tensor) and tensor.numel()
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115
    arguments = tensor.device.index, file.name, tuple(tensor.shape), tensor.dtype
    tensor.set_(_rebuild_cuda_tensor(*arguments).copy_(tensor))
    tensor.file = file  # others cannot open it once its owner has let it go
    return _rebuild_cuda_tensor, arguments


def _replacements(gpu):
    """(owner, name, replacement) for each part of torch that would reach a real driver."""
    generator, adam, autocast = torch.Generator, torch.optim.Adam.__init__, torch.autocast.__init__
    new_group, run = dist.new_group, threading.Thread._bootstrap_inner

    class HostGenerator(generator):
        def __new__(cls, device=None):
            return generator()

    def plain_adam(self, *args, **kwargs):
        adam(self, *args, **kwargs | {"fused": None, "foreach": False})
        self.register_step_pre_hook(lambda *_: setattr(_fused, "is_running", True))
        self.register_step_post_hook(lambda *_: setattr(_fused, "is_running", False))

    def run_under_rules(thread):
        with _Rules(gpu):
            run(thread)

    yield from ((torch.cuda, name, value) for name, value in _cuda_functions(gpu).items())
    yield reductions, "reduce_tensor", _reduce_tensor
    yield torch, "Generator", HostGenerator
    yield torch.optim.Adam, "__init__", plain_adam
    yield torch.autocast, "__init__", lambda self, _, *args, **kwargs: autocast(self, "cpu", *args, **kwargs)
    yield torch.nn.LSTM, "flatten_parameters", lambda _: None
    yield dist, "new_group", lambda **options: new_group(**options | {"backend": "gloo"})
    yield threading.Thread, "_bootstrap_inner", run_under_rules
    for name in dir(torch.optim.Optimizer):
        if name.endswith("graph_capture_health_check"):
            yield torch.optim.Optimizer, name, lambda _: None


@contextmanager
def simulated_gpu():
    """For this thread and those that it starts. DGL is left out: it would see through the marks."""
    gpu = SimulatedGpu()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, DIST_GNN_KERNELS="torch"))
        for owner, name, value in list(_replacements(gpu)):
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(_Rules(gpu))
        probe = torch.zeros(1, dtype=torch.int64, device="cuda")
        if not probe[probe].is_cuda:  # as in torch 2.3
            pytest.skip("this torch hides indexing from a TorchFunctionMode")
        yield gpu


@contextmanager
def any_gpu():
    """The real one if there is one."""
    with ExitStack() as stack:
        yield None if torch.cuda.is_available() else stack.enter_context(simulated_gpu())


_for_good = ExitStack()


def install():
    """Simulates a GPU until this process ends."""
    _for_good.enter_context(simulated_gpu())
