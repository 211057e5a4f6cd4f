"""Watches the first run of a function for what no recording could repeat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from .._analysis.operators import addresses_storage, named_arguments, written_arguments
from .._analysis.recordable import check_devices, check_operator, located, skip_for, tensors_in
from .._analysis.source import current_frame
from .._report import Skip
from .._torch.basics import Operator, TorchDispatchMode, storage_id, with_lazy_views
from .base import Work


class Observer(TorchDispatchMode):
    """It never raises: the call is the user's, and must finish."""

    supports_higher_order_operators = True

    def __init__(self, work: Work, on_host: bool) -> None:
        super().__init__()
        self.work, self._on_host = work, on_host
        self.skip: Skip | None = None
        self.node: fx.Node | None = None
        self.addresses_storage = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run(self, args: list[Any]) -> Sequence[Any]:
        if self.work.piece:
            with self:
                return self.work.run_node_by_node(args)
        with self, _Escapes(self):
            return self.work.run(args)

    def refuse(self, skip: Skip) -> None:
        if self.skip is None:
            self.node = self.work.running
            self.skip = skip if self.work.piece else located(skip, current_frame())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with with_lazy_views():
            return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, Operator):
            self.refuse(skip_for("incompatible", f"{op.__name__} cannot be recorded"))
        if self.skip is None:
            named = named_arguments(op, args, kwargs)
            self.addresses_storage |= addresses_storage(op)
            if skip := check_operator(op, named, self._on_host):
                self.refuse(skip)
            else:
                return self.call(op, args, kwargs, named)
        return op(*args, **kwargs)

    def call(self, op: Operator, args: Any, kwargs: Any, named: dict[str, Any]) -> Any:
        raise NotImplementedError


class DeviceObserver(Observer):
    def __init__(self, work: Work, accelerated: bool) -> None:
        super().__init__(work, on_host=False)
        self._accelerated = accelerated
        self.written_storages: set[int] = set()

    def call(self, op: Operator, args: Any, kwargs: Any, named: dict[str, Any]) -> Any:
        self.written_storages.update(map(storage_id, written_arguments(op, named)))
        result = op(*args, **kwargs)
        inputs, results = tensors_in(named), tensors_in(result)
        # Compiled attention returns its seed on the host, beside results on the device.
        results = [tensor for tensor in results if not tensor.is_cpu] or results
        if self._accelerated and (skip := check_devices(op, inputs, results, False)):
            self.refuse(replace(skip, remedy="Keep the function's tensors on one device"))
        return result


class _Escapes(TorchFunctionMode):
    """The ways to read a tensor that call no operator."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__):
            reason = f"{func.__name__} reads a tensor's values on the host"
            self._observer.refuse(skip_for("host_sync", reason))
        return func(*args, **(kwargs or {}))
