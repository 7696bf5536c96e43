"""A pretend accelerator: a real torch device whose memory and kernels are the CPU's.

Its tensors have real values, so whole commands can run on it, and it is as strict as a GPU. It refuses tensors of two
devices in one call, `.numpy()`, a CPU's random generator and, as MPS does, float64. Autocast follows CUDA's lists.
Code that asks for `"cuda"` by name does not see it.

`install` changes torch for the rest of the process, so the tests that use it run in a process of their own.
"""

import re
from collections import Counter
from pathlib import Path

import torch
from torch.utils import backend_registration

NAME = "pretend"
CPU = torch.device("cpu")
# How many matrix products the device has computed, by their type.
products = Counter()
# MPS has none. Only CUDA computes in fp16, where torch's loss scaler needs it.
has_float64 = False

_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset.redispatch
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
# These take their indices from the CPU too.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Most operators take a CPU's tensor that has no dimensions as a number. These do not.
_TAKE_NO_NUMBERS = {"cat", "stack", "embedding", "gather", "index_select"}
# These have no kernel of the CPU's own, and their shared kernels would look for one of the device's.
_SHARED = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
# Most arguments are of these types, which hold no tensor.
_PLAIN = {int, float, bool, type(None)}
# torch drops a registration with the library that made it.
_libraries = []


class _Backend(backend_registration._DummyBackendModule):
    """What torch expects of a device's module, such as `torch.cuda`."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        pass

    def empty_cache(self):
        pass


def install():
    """Register the device with torch, and return it."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)  # A device written in Python has no threads of its own.
    _register_kernels()
    _register_autocast()
    _copy_storages_as_tensors()
    _keep_tied_weights()
    return torch.device(NAME, 0)


def _alias(blank, tensor):
    """Make `blank` a view of `tensor`'s memory, though the two are on different devices."""
    memory = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), blank.device, memory.nbytes())
    borrowed.keeps_alive = memory
    return _set_storage(_CPU_KERNELS, blank, borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_cpu(tensor):
    if tensor.numel() == 0:  # It may be an `out` argument, which a kernel must be free to resize.
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return _alias(torch.empty(0, dtype=tensor.dtype), tensor)


def _on_device(tensor):
    if tensor.dtype == torch.float64 and not has_float64:
        raise TypeError("The pretend device has no float64, as MPS has none.")
    return _alias(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def _map_tensors(function, value):
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([part if type(part) in _PLAIN else _map_tensors(function, part) for part in value])
    if kind is dict:
        return {key: _map_tensors(function, part) for key, part in value.items()} if value else value
    return function(value) if isinstance(value, torch.Tensor) else value


def _tensors_in(value):
    found = []
    _map_tensors(found.append, value)
    return found


def _refuse_what_a_gpu_would(name, writes, args, kwargs):
    if torch.Generator in map(type, (*args, *kwargs.values())):
        raise RuntimeError(f"{name} was given a CPU's generator on the pretend device.")
    if name in _COPIES:
        return
    if name in _INDEXING:
        if args[0].is_cpu:
            raise RuntimeError(f"{name} was given indices on the pretend device for a tensor on the CPU.")
        args = (args[0], *args[2:])
    for tensor in _tensors_in((args, kwargs)):
        if tensor.is_cpu and (tensor.ndim > 0 or name in _TAKE_NO_NUMBERS or (writes and tensor is args[0])):
            raise RuntimeError(f"{name} expected all tensors on one device, but found the pretend device and the CPU.")


def _computing_kernel(operator):
    """Return a kernel that shows its arguments to the CPU's kernel, and labels the results as the device's."""
    schema = operator._schema
    name = schema.name.removeprefix("aten::")
    writes = schema.is_mutable
    tensor_places = [at for at, argument in enumerate(schema.arguments) if argument.type == torch._C.TensorType.get()]

    def kernel(*args, **kwargs):
        _refuse_what_a_gpu_would(name, writes, args, kwargs)
        if name in _PRODUCTS:
            products[args[0].dtype] += 1
        leaves_device = kwargs.get("device") == CPU
        if kwargs.get("device"):
            kwargs["device"] = CPU
        twins = {}

        def shown(tensor):
            if id(tensor) not in twins:
                twins[id(tensor)] = (tensor, tensor if tensor.is_cpu else _on_cpu(tensor))
            return twins[id(tensor)][1]

        def labelled(result):
            for tensor, twin in twins.values():
                if result is twin:
                    return tensor
            return result if leaves_device else _on_device(result)

        # A number that torch had wrapped in a tensor arrives unwrapped, and needs another overload.
        unwrapped = any(type(args[at]) in _PLAIN for at in tensor_places if at < len(args))
        function = operator.overloadpacket if unwrapped else operator
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            results = function(*_map_tensors(shown, args), **_map_tensors(shown, kwargs))
            for tensor, twin in twins.values() if writes else ():
                if twin.shape != tensor.shape:
                    _alias(tensor, twin)
            return _map_tensors(labelled, results)

    return kernel


def _view_kernel(operator):
    """A view reads no memory, so the CPU's kernel serves as it is."""
    return lambda *args, **kwargs: operator.redispatch(_CPU_KERNELS, *args, **kwargs)


def _resize(tensor, size, memory_format=None):
    """Borrowed memory cannot grow, so a larger tensor gets new memory."""
    if torch.Size(size).numel() > tensor.numel():
        return _alias(tensor, torch.empty(size, dtype=tensor.dtype))
    return torch.ops.aten.resize_.default.redispatch(_CPU_KERNELS, tensor, size)


def _operator(name, overload):
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def _register_kernels():
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for full_name in torch._C._dispatch_get_all_op_names():
        has_kernel = full_name in _SHARED or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        # Without `_fused_sdp_choice`, attention takes torch's plain kernel and not the CPU's fused one.
        if not full_name.startswith("aten::") or not has_kernel or full_name == "aten::_fused_sdp_choice":
            continue
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        operator = _operator(name, overload)
        if name == "resize_":
            kernel = _resize
        elif operator.is_view or name in ("set_", "is_set_to"):
            kernel = _view_kernel(operator)
        else:
            kernel = _computing_kernel(operator)
        library.impl(operator, kernel, "PrivateUse1")


def _autocast_kernel(operator, policy):
    def eligible(tensor):
        return not tensor.is_cpu and tensor.is_floating_point()

    def kernel(*args, **kwargs):
        dtype = torch.get_autocast_dtype(NAME)
        if policy == "PROMOTE":
            if any(eligible(tensor) and tensor.dtype == torch.float32 for tensor in _tensors_in(args)):
                dtype = torch.float32
        elif policy != "LOWER_PRECISION_FP":
            dtype = torch.float32
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            args, kwargs = _map_tensors(lambda tensor: tensor.to(dtype) if eligible(tensor) else tensor, (args, kwargs))
            return operator(*args, **kwargs)

    return kernel


def _register_autocast():
    """CUDA's lists of operators are in a header that torch's wheel includes."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    listed = torch.library.Library("aten", "IMPL")
    _libraries.extend([others, listed])
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        macro = header.split(f"#define AT_FORALL_{policy}(_)")[1].split("\n\n")[0]
        for name, overload in re.findall(r"\b_\((\w+),? ?(\w*)\)", macro):
            operator = _operator(name, overload)
            listed.impl(operator, _autocast_kernel(operator, policy), "AutocastPrivateUse1")


def _copy_storages_as_tensors():
    """`deepcopy` clones storages, which needs an allocator that this device lacks."""
    clone = torch.UntypedStorage.clone

    def clone_anywhere(storage):
        if storage.device.type != NAME:
            return clone(storage)
        as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (storage.nbytes(),), (1,))
        return as_bytes.clone().untyped_storage()

    torch.UntypedStorage.clone = clone_anywhere


def _keep_tied_weights():
    """`Module.to` keeps a shared weight shared between the CPU and CUDA, but would make two of it here."""
    apply = torch.nn.Module._apply

    def apply_keeping_ties(module, function, recurse=True):
        holders = {}
        for owner in module.modules():
            for name, weight in owner.named_parameters(recurse=False, remove_duplicate=False):
                holders.setdefault(weight, []).append((owner, name))
        apply(module, function, recurse)
        for (first, first_name), *others in holders.values():
            for owner, name in others:
                owner._parameters[name] = first._parameters[first_name]
        return module

    torch.nn.Module._apply = apply_keeping_ties
