"""A second device for machines that have no GPU: `pytest --device cuda --simulate`, or likewise with `mps`.

Its tensors lie in ordinary memory and the CPU's kernels compute them, but it refuses what the real one would: operands
on two devices, a CPU's generator, NumPy, operators for which torch lists no kernel there, and on MPS float64. So it
shows where tensors are placed, and says nothing of a real device's rounding, memory or speed.
"""

import ctypes
from functools import partial
from importlib.resources import files

import torch
import yaml
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "simulated"
# DLPack's codes for the two devices. Its tensor starts with a pointer, which the code follows.
_CODES = {"cpu": 1, NAME: 12}
_TRANSFERS = ("copy_", "_copy_from", "_copy_from_and_resize")
_INDEXING = ("index", "index_put_", "_index_put_impl_")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_library = torch.library.Library("aten", "IMPL")
_lacking_dtypes = set()


class _Backend(_DummyBackendModule):
    def is_available(self):
        """PEFT and the Trainer would take it, and they are not what is tested."""
        return False

    def empty_cache(self):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


def install(like):
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    if like == "mps":
        torch.Tensor.is_mps = property(lambda tensor: tensor.device.type == NAME)
        _lacking_dtypes.add(torch.float64)
    lacking = _without_kernel(like.upper())
    for name in {
        *torch._C._dispatch_get_registrations_for_dispatch_key("CPU"),
        *(f"aten::{own}" for own in _TRANSFERS),
    }:
        space, _, name = name.partition("::")
        if space == "aten":
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            _library.impl(operator, partial(_refuse if name in lacking else _run, operator), "PrivateUse1")
    _library.impl("convolution_overrideable", partial(_run, torch.ops.aten.convolution.default), "PrivateUse1")
    return NAME


def _without_kernel(backend):
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = {own["func"].partition("(")[0]: own for own in yaml.load(table.read_bytes(), yaml.CSafeLoader)}

    def backends(entry):
        delegate = entries.get(entry.get("structured_delegate"), {})
        return {key for own in (entry, delegate) for keys in own.get("dispatch", ()) for key in keys.split(", ")}

    return {
        name
        for name, entry in entries.items()
        if "CPU" in (keys := backends(entry)) and not any(key == backend or "Composite" in key for key in keys)
    }


def _refuse(operator, *_, **__):
    raise NotImplementedError(f"The operator {operator} is not implemented for this device.")


def _run(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    if operator.is_view or name in ("_reshape_alias", "set_"):
        return operator.redispatch(_CPU, *args, **kwargs)
    if name.startswith("_copy_from"):
        return _run(torch.ops.aten.copy_.default, args[1], args[0])
    if name == "resize_":
        return _resized(args[0], args[1])
    if name == "histc" and not args[0].is_floating_point():  # A GPU takes integers, and the CPU's kernel does not.
        return _run(operator, args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    _require_placed(name, args, kwargs)
    originals = {}

    def to_cpu(item):
        if isinstance(item, torch.device):
            return torch.device("cpu")
        if not isinstance(item, torch.Tensor):
            return item
        alias = item if item.is_cpu else _relabelled(item, "cpu") if item.numel() else _empty(item)
        originals[id(alias)] = item
        return alias

    def back(item):
        if id(item) not in originals:
            return _relabelled(item, NAME)
        original = originals[id(item)]
        if original.shape != item.shape:  # An `out` that the kernel had to resize.
            original.set_(_relabelled(item, NAME))
        return original

    args, kwargs = pytree.tree_map(to_cpu, (args, kwargs))
    # A number that torch had wrapped as a tensor arrives bare.
    args = [
        torch.tensor(own) if isinstance(own, int | float) and str(formal.type) == "Tensor" else own
        for own, formal in zip(args, operator._schema.arguments, strict=False)
    ]
    return pytree.tree_map_only(torch.Tensor, back, operator(*args, **kwargs))


def _require_placed(name, args, kwargs):
    if name in _INDEXING:  # Indices may stay on the CPU.
        args = (args[0], *args[2:]) if not args[0].is_cpu else args
    for item in () if name in _TRANSFERS else pytree.tree_leaves((args, kwargs)):
        if isinstance(item, torch.Generator):
            raise RuntimeError(f"{name}: expected a '{NAME}' device type for generator but found 'cpu'")
        is_scalar = isinstance(item, torch.Tensor) and not item.ndim and item is not kwargs.get("out")
        if isinstance(item, torch.Tensor) and item.is_cpu and not is_scalar:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found {NAME} and cpu")


def _resized(tensor, shape):
    if tensor.shape != tuple(shape):
        tensor.set_(tensor.new_empty(shape))
    return tensor


def _empty(like):
    return torch.empty(like.shape, dtype=like.dtype, device="cpu")


def _relabelled(tensor, device):
    """The same memory, as a tensor of the other device."""
    if device == NAME and tensor.dtype in _lacking_dtypes:
        raise TypeError(f"This device does not support {tensor.dtype}.")
    capsule = torch._C._to_dlpack(tensor)
    ctypes.c_int32.from_address(_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)).value = _CODES[device]
    return torch._C._from_dlpack(capsule)
