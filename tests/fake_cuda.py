"""A fake GPU: CPU tensors that report the device `cuda:0`.

Unlike the tensors of torch's FakeTensorMode they have values, so a whole run works on them. They
follow CUDA's autocast rules and refuse to mix with host tensors. The fake records operations,
synchronizations and transferred bytes. It patches torch permanently, so it needs its own process.
"""

import threading
import traceback
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)
IS_POSSIBLE = torch.backends.cuda.is_built() and hasattr(torch._C, "_ensureCUDADeviceGuardSet")

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs the result of these, or its size.
SYNCHRONIZING_OPS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero}
SYNCHRONIZING_OPS |= {aten._unique2, aten.unique_consecutive, aten.masked_select, aten.bincount}


class FakeCudaTensor(torch.Tensor):
    def __new__(cls, host):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return GPU.run(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        assert force, "can't convert cuda:0 device type tensor to numpy"
        return self.detach().cpu().numpy()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def register_hook(self, hook):
        self.grad_fn.metadata["hook"] = hook

    @torch.no_grad()
    def backward(self):
        """Call autograd's nodes directly, since its engine would ask the driver for streams."""
        predecessors, pending = {}, [self.grad_fn]
        while pending:
            if (node := pending.pop()) not in predecessors:
                predecessors[node] = [other for other, _ in node.next_functions if other]
                pending += predecessors[node]
        gradients = {node: [None] * len(node._input_metadata) for node in predecessors}
        gradients[self.grad_fn][0] = torch.ones_like(self)
        for node in reversed(list(TopologicalSorter(predecessors).static_order())):
            first, *rest = gradients.pop(node)
            first = node.metadata["hook"](first) if "hook" in node.metadata else first
            outputs = getattr(node, "apply", node)(first, *rest)
            outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
            for (target, slot), gradient in zip(node.next_functions, outputs, strict=False):
                if target and gradient is not None:
                    metadata, total = target._input_metadata[slot], gradients[target][slot]
                    gradient = gradient.sum_to_size(metadata.shape).to(metadata.dtype)
                    gradients[target][slot] = gradient if total is None else total + gradient


class FakeGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.syncs = []
        """The source line of each synchronization of the main thread."""
        self.operations = []
        """The name of each operation on the device."""
        self.overlapped_operations = []
        """For each wait on an event, the operations that were queued after it was recorded."""
        self.transferred_bytes = 0

    def synchronize(self):
        frames = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        frame = next(frame for frame in reversed(frames) if "/torch/" not in frame.filename)
        self.syncs.append(f"{Path(frame.filename).name}: {frame.line}")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.run(op, args, kwargs or {})

    def run(self, op, args, kwargs):
        name, requested_device = op.overloadpacket, kwargs.get("device")
        if name in (aten._pin_memory, aten.pin_memory):
            return args[0].clone()
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        from_gpu = any(isinstance(tensor, FakeCudaTensor) for tensor in tensors)
        to_gpu = requested_device.type == "cuda" if requested_device else from_gpu
        if "pin_memory" in kwargs:
            kwargs = kwargs | {"pin_memory": False}
        if not (from_gpu or to_gpu):
            return op(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE):
            with self:  # Inference mode dispatches composite operations such as `to` undecomposed.
                return op._op_dk(COMPOSITE, *args, **kwargs)

        self.operations.append(name.__name__)
        if name in (aten._to_copy, aten.copy_):
            is_copy_into = name is aten.copy_
            is_transfer = args[0].device != args[1].device if is_copy_into else from_gpu != to_gpu
            self.transferred_bytes += is_transfer * args[0].numel() * args[0].element_size()
            is_non_blocking = any(args[2:]) if is_copy_into else kwargs.get("non_blocking")
            synchronizes = is_transfer and not is_non_blocking
        elif name in INDEXING_OPS:  # A mask must be counted, and host indices must be copied.
            assert isinstance(args[0], FakeCudaTensor), "indices should be on the tensor's device"
            indices = [index for index in args[1] if index is not None]
            synchronizes = any(index.dtype == torch.bool or index.is_cpu for index in indices)
        else:
            host_tensors = [x for x in tensors if x.ndim and not isinstance(x, FakeCudaTensor)]
            assert not (host_tensors and from_gpu), f"{op} got tensors on two devices"
            synchronizes = name in SYNCHRONIZING_OPS
        if synchronizes:
            self.synchronize()

        inputs_by_id = {id(getattr(tensor, "host", tensor)): tensor for tensor in tensors}
        args, kwargs = tree_map_only(FakeCudaTensor, lambda tensor: tensor.host, (args, kwargs))
        result = op(*args, **kwargs | ({"device": torch.device("cpu")} if requested_device else {}))

        def wrap_output(host):
            if op._schema.is_mutable and id(host) in inputs_by_id:
                return inputs_by_id[id(host)]
            if op.is_view and not args[0].is_inference():
                with torch.inference_mode(False):  # A view of a parameter is a normal tensor.
                    return FakeCudaTensor(host)
            return FakeCudaTensor(host) if to_gpu else host

        return tree_map_only(torch.Tensor, wrap_output, result)


GPU = FakeGpu()


class FakeEvent:
    def __init__(self, **_):
        self.operation_count = 0

    def record(self, stream=None):
        self.operation_count = len(GPU.operations)

    def synchronize(self):
        if threading.current_thread() is threading.main_thread():
            GPU.overlapped_operations.append(GPU.operations[self.operation_count :])
            GPU.synchronize()


@contextmanager
def simulate_cuda():
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.backends.cudnn.enabled = False
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    stream = mock.Mock(synchronize=GPU.synchronize, is_capturing=lambda: False)
    return_values = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_stream": stream,
        "get_arch_list": ["sm_70"],
        "get_device_capability": (7, 0),
        "get_rng_state_all": [],
    }
    for name in ("_lazy_init", "set_device", "set_rng_state_all", "empty_cache", *return_values):
        setattr(torch.cuda, name, lambda *_, name=name, **__: return_values.get(name))
    torch.cuda.synchronize = lambda *_: GPU.synchronize()
    torch.cuda.Event = FakeEvent
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch.accelerator.current_accelerator = lambda **_: torch.device("cuda")
    torch.accelerator.device_count = lambda: 1
    torch.accelerator.current_stream = torch.cuda.current_stream
    with GPU:
        yield GPU
