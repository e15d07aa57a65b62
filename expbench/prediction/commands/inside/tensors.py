"""Giving a script fake weights, and CPU tensors where it asks for CUDA ones."""

import inspect
import math
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from expbench.compat.fake_weights import convert_parameters_in_place
from expbench.compat.weightless import FakeTensor, FakeTensorMode
from expbench.prediction.commands.inside.answers import Answers
from expbench.prediction.commands.records import Request
from expbench.script.changes.hooks import change_arguments
from expbench.script.checking.places import is_users

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_NEED_DATA = ("__deepcopy__", "data_ptr", "__format__", "numpy", "__array__")
_MAX_REAL_ELEMENTS = 2**20
_MADE_UP = (
    "It reads values that depend on weights, and could save them in script.writable for a real run "
    "to find. Leave that key out, or allow user namespaces, so that its writes can be discarded."
)
_CUDA = torch.device("cuda", 0)
# What the user's own code reads of any tensor. Libraries must see the truth, or they would call
# CUDA's kernels.
_ON_CUDA = {Tensor.device.__get__: _CUDA, Tensor.is_cuda.__get__: True}  # type: ignore[attr-defined]


class FakeTensors(TorchFunctionMode):
    """Fake CUDA tensors would fail in a CPU build of torch, so all tensors stay on the CPU."""

    def __init__(self, fake_mode: FakeTensorMode, request: Request, answers: Answers) -> None:
        super().__init__()
        fakes_cuda = request.gpu is not None
        self.fake_mode, self._fakes_cuda = fake_mode, fakes_cuda
        self._has_real_writes, self._answers = request.has_real_writes, answers
        self.has_asked_for_cuda = self.has_offloaded = False
        self.on_gpu = WeakIdKeyDictionary()  # the real tensors that the script has moved there
        self.weights_on_gpu = WeakIdKeyDictionary()
        self._replacements = WeakIdKeyDictionary()
        register_module_parameter_registration_hook(self._replace_parameter)
        convert_parameters_in_place(self._convert_parameter)
        change_arguments(save_on_cpu, lambda given: setattr(self, "has_offloaded", fakes_cuda))
        device_of = vars(FakeTensor)["device"].fget  # a property, which no function mode sees
        FakeTensor.device = property(lambda x: _CUDA if self._seems_on_gpu(x) else device_of(x))  # type: ignore[method-assign, assignment]

    def fake_like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        shape, strides = tensor.shape, tensor.stride()
        with self.fake_mode:
            return torch.empty_strided(shape, strides, dtype=dtype or tensor.dtype, device="cpu")

    def _convert_parameter(self, parameter: Tensor, like: Tensor) -> None:
        if like.dtype != parameter.dtype:
            parameter.data = self.fake_like(parameter, like.dtype)
        if like in self.on_gpu:
            self.weights_on_gpu[parameter] = True

    def _replace_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        """One that is tied must be replaced by the same again, and a lazy one has no shape yet."""
        if isinstance(parameter, FakeTensor) or is_lazy(parameter):
            return None
        if parameter not in self._replacements:
            fake = nn.Parameter(self.fake_like(parameter), parameter.requires_grad)
            vars(fake).update(vars(parameter))
            self._replacements[parameter] = fake
        return self._replacements[parameter]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            return (
                _ON_CUDA[func] if func in _ON_CUDA and self._seems_on_gpu(args[0]) else func(*args)
            )
        if args and isinstance(args[0], FakeTensor) and name in _NEED_DATA:
            return self._without_data(name, *args)
        if self._has_real_writes and name == "tolist" and isinstance(args[0], FakeTensor):
            self._require_one_number(args[0])
        is_for_cuda, is_for_cpu = False, _is_for_cpu(name, args, kwargs)
        self.has_offloaded |= (
            is_for_cpu and self.has_asked_for_cuda and _is_worth_offloading(args[0])
        )
        if self._fakes_cuda and name == "pin_memory":
            return args[0]
        if self._fakes_cuda and (name in ("to", "cuda", "_parse_to") or kwargs):
            func, args, kwargs, is_for_cuda = _on_cpu(func, name, args, kwargs)
            self.has_asked_for_cuda |= is_for_cuda
        if func in _FACTORIES and _is_large(args, kwargs) and (is_for_cuda or _is_in_a_module()):
            with self.fake_mode:
                return func(*args, **kwargs)
        output = func(*args, **kwargs)
        if type(output) is Tensor and not (output.requires_grad or is_for_cpu):
            if is_for_cuda:  # a new object, which is dropped when the copy on the GPU would be
                self.on_gpu[output := output.detach()] = True
            elif self.on_gpu and any(type(x) is Tensor and x in self.on_gpu for x in args):
                self.on_gpu[output] = True
        return output

    def _seems_on_gpu(self, tensor: Tensor) -> bool:
        if not (self.has_asked_for_cuda and is_users(next(_callers()).f_code.co_filename)):
            return False
        return isinstance(tensor, FakeTensor) or tensor in self.on_gpu

    def _without_data(self, name: str, tensor: Tensor, *args: Any) -> Any:
        if name == "__deepcopy__":  # which would also copy its mode, and two modes do not mix
            fake, is_weight = self.fake_like(tensor), isinstance(tensor, nn.Parameter)
            return nn.Parameter(fake, tensor.requires_grad) if is_weight else fake
        if name == "data_ptr":  # accelerate tells parameters apart by it. Others might read there.
            is_accelerate = next(_callers()).f_globals["__name__"].startswith("accelerate.")
            return id(tensor) if is_accelerate else 0
        if name == "__format__":
            return format(1.0, *args)
        if self._has_real_writes:
            self._require_one_number(tensor)
        return _ones_like(tensor)

    def _require_one_number(self, tensor: Tensor) -> None:
        if tensor.numel() > 1:
            self._answers.stop(_MADE_UP, is_final=False)


def _ones_like(tensor: Tensor) -> Any:
    """For values that are read to be logged."""
    import numpy as np  # which the script has, if it gets here

    dtype = str(tensor.dtype).removeprefix("torch.").replace("bfloat16", "float32")
    return np.broadcast_to(np.ones((), dtype), tensor.shape)


def _on_cpu(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any, bool]:
    """The same call for the CPU, and whether it was for a GPU."""
    if name == "cuda":
        return Tensor.to, (args[0], "cpu"), {}, True
    kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
    if func is not torch.device and _is_cuda(kwargs.get("device")):
        return func, args, kwargs | {"device": "cpu"}, True
    if name == "_parse_to" and args and _is_cuda(args[0]):  # Module.to
        return func, (_CUDA, *args[1:]), kwargs, True
    if name == "to" and len(args) > 1 and _is_cuda(args[1]):
        return func, (args[0], "cpu", *args[2:]), kwargs, True
    return func, args, kwargs, False


def _is_for_cpu(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name != "to":
        return name == "cpu"
    device = kwargs.get("device", args[1] if len(args) > 1 else None)
    return device == "cpu"  # a torch.device is what a library has read from another tensor


def _is_worth_offloading(tensor: Tensor) -> bool:
    """A module converts an empty tensor in place of each fake weight."""
    is_large = isinstance(tensor, FakeTensor) and tensor.numel() > _MAX_REAL_ELEMENTS
    return tensor.numel() == 0 or (is_large and tensor.requires_grad)


def _is_cuda(device: object) -> bool:
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return type(device) is int


def _is_large(args: Any, kwargs: dict[str, Any]) -> bool:
    """Only floating-point tensors are faked: the values of others are likely to be read."""
    shape = kwargs.get("size") or (args[0] if args and not isinstance(args[0], int) else args)
    dtype = kwargs.get("dtype") or torch.float32
    return dtype.is_floating_point and math.prod(shape) > _MAX_REAL_ELEMENTS


def _is_in_a_module() -> bool:
    """Whether a module's constructor is running."""
    constructors = (x for x in _callers() if x.f_code.co_name == "__init__")
    return any(isinstance(x.f_locals.get("self"), nn.Module) for x in constructors)


def _callers() -> Iterator[FrameType]:
    """Without this file's frames, and those of the function modes that passed the call on."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals is not globals() and frame.f_code.co_name != "__torch_function__":
            yield frame
        frame = frame.f_back
