"""A stand-in for a graphics card: tensors on the meta device, and a record of what is asked of it.

It shows placement, waits, the operations that are launched and the memory that they hold. It says nothing of values.
Meta tensors have no autocast, so the memory is that of float32, as on an old card.
"""

import sys
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tcgan.models.gan import projected
from tcgan.system import device, memory

META = torch.device("meta")
aten = torch.ops.aten


class Card(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launched = None  # a list, once a test wants the operations
        self.waits = 0
        self.held = 0
        self.peak = 0
        self._storages = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        has_card = any(tensor.is_meta for tensor in tensors)
        if function is aten._local_scalar_dense.default and has_card:
            self.waits += 1
            return False if args[0].dtype == torch.bool else 1.0
        if function is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            self.waits += has_card or not kwargs.get("non_blocking")
            if has_card:
                return torch.ones(args[0].shape, dtype=args[0].dtype)
        elif has_card:
            assert all(tensor.is_meta or not tensor.ndim for tensor in tensors), f"{function} mixes devices"
        result = self._run(function, args, kwargs)
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.is_meta]
        if self.launched is not None and (made or has_card):
            self.launched.append((function, repr(tree_map(self._described, (args, kwargs)))))
        for tensor in made:
            self._hold(tensor.untyped_storage())
        return result

    @staticmethod
    def _run(function, args, kwargs):
        if "_fused_" in function.__name__:  # optimisers work in place, and not all have a meta kernel
            return None
        return function(*args, **kwargs)

    @staticmethod
    def _described(leaf):
        return (leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) and leaf.is_meta else leaf

    def _hold(self, storage):
        if storage._cdata not in self._storages:
            self._storages.add(storage._cdata)
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._release, storage._cdata, storage.nbytes())

    def _release(self, key, size):
        self._storages.discard(key)
        self.held -= size


class _Literals(TorchFunctionMode):
    """Making a tensor on a card from Python's numbers waits for it, but dispatches no copy."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and result is not args[0]:
            self.card.waits += result.is_meta
        return result


@contextmanager
def pretend_card(monkeypatch, size):
    card = Card()

    def wait():
        card.waits += 1

    replacements = {
        (device, "state"): lambda: SimpleNamespace(device=META),
        (device, "accelerator"): lambda: SimpleNamespace(backward=torch.Tensor.backward),
        (device, "autocast"): lambda precision: nullcontext(),
        (device, "synchronize"): wait,
        (device, "peak_operations_per_second"): lambda precision: 1e14,
        (memory, "free_bytes"): lambda: size - card.held,
        (sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices"): lambda: ["meta"],
        (torch, "autocast"): lambda *arguments, **options: nullcontext(),
        (torch, "is_autocast_enabled"): lambda kind: False,
        (device, "reseed"): lambda *key: None,
    }
    with ExitStack() as stack:
        patch = stack.enter_context(monkeypatch.context())
        for (owner, name), value in replacements.items():
            patch.setattr(owner, name, value)
        for cached in (projected.backbone, device.is_fast):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        stack.enter_context(card)
        stack.enter_context(_Literals(card))
        yield card
