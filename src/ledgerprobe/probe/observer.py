"""Watches a segment run: dispatched operators, the insides of wrapper operators, and compiled kernels."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ledgerprobe.ledger.program import Launch
from ledgerprobe.probe import inductor
from ledgerprobe.probe.operators import Operator, Use, describe, tensors_in, uses_of
from ledgerprobe.probe.patches import Patches
from ledgerprobe.probe.recording import Recording


class Observer(TorchDispatchMode):
    """Runs every call as it would have run. An error of our own is kept in `error`, never raised at the caller.

    It must be stopped no deeper in the engine's calls than it was started. `inference_mode` puts back on exit the
    dispatch keys that it found on entry, and would leave them pointing at a mode that is gone.
    """

    supports_higher_order_operators = True

    def __init__(self, module_names: Collection[str]) -> None:
        super().__init__()
        self.recording: Recording | None = None  # None lets calls pass
        self.error: Exception | None = None
        self._module_names = module_names
        self._scope: tuple[str, ...] = ()
        self._module: str | None = None
        self._patches = Patches()
        self._watched: set[ModuleType] = set()
        self._started = False
        self._launches = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Without this, a torch.compile function called under the mode runs eagerly from then on.
        return True

    def record_into(self, recording: Recording) -> None:
        modules = set(inductor.compiled_modules()) - self._watched
        self._watched |= modules
        for module, kernel in inductor.kernels_of(modules):
            self._patches.wrap(module, kernel.name, partial(self._watch_kernel, kernel))
        self.resume()
        self.recording = recording

    def resume(self) -> None:
        """Also needed after leaving an `inference_mode` inside which the observer was started."""
        if self._started:
            self.__exit__(None, None, None)
        self.__enter__()
        self._started = True

    def stop(self) -> None:
        self._patches.undo()
        if self._started:
            self.__exit__(None, None, None)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operator = self._try(describe, func) if isinstance(func, torch._ops.OpOverload) else None
        if operator is None or operator.never_launches:
            return func(*args, **kwargs)
        if operator.is_wrapper and (keys := self._try(_backend_keys, args, kwargs)) is not None:
            return self._run_wrapper(operator, partial(func.redispatch, keys), args, kwargs)
        result = func(*args, **kwargs)
        self._safely(self._add_operator, operator, args, kwargs, result)
        return result

    def _run_wrapper(
        self, operator: Operator, body: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        outer_scope, outer_module = self._scope, self._module
        launches_before = self._launches
        self._scope = (*outer_scope, operator.name)
        self._module = self._safely(self._module_among, (*args, *kwargs.values())) or outer_module
        try:
            # A compiled function inside the body keeps its guards only under both of these.
            with torch.overrides.enable_reentrant_dispatch(), self:
                result = body(*args, **kwargs)
            self._scope = outer_scope
            if self._launches == launches_before:
                self._safely(self._add_opaque_wrapper, operator, args, kwargs, result)
            return result
        finally:
            self._scope, self._module = outer_scope, outer_module

    def _watch_kernel(self, kernel: inductor.Kernel, original: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            self._safely(self._add_kernel, kernel, args)
            return original(*args)

        return watched

    def _add_kernel(self, kernel: inductor.Kernel, args: Sequence[Any]) -> None:
        launch = Launch(kernel.name, "compiled", (), self._scope, self._module, kernel.code)
        self._add(launch, kernel.uses(args))

    def _add_operator(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        launch = Launch(operator.name, "operator", (), self._scope, self._module)
        self._add(launch, uses_of(operator, args, kwargs, result))

    def _add_opaque_wrapper(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> None:
        """A wrapper that wrote something with no launch in sight called a kernel that we cannot see."""
        if any(use.access != "read" and use.tensor.numel() for use in uses_of(operator, args, kwargs, result)):
            self._add_operator(operator, args, kwargs, result)

    def _module_among(self, values: Sequence[Any]) -> str | None:
        # Only a module's own name is kept: any other string might be the user's data.
        names = (getattr(value, "value", value) for value in values)
        return next((name for name in names if isinstance(name, str) and name in self._module_names), None)

    def _add(self, launch: Launch, uses: list[Use]) -> None:
        assert self.recording
        self._launches += self.recording.add(launch, uses)

    def _safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """For the work of recording, which is skipped while there is nothing to record into."""
        return self._try(action, *args) if self.recording and not self.recording.disturbed else None

    def _try(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except Exception as error:
            self.error, self.recording = self.error or error, None
            return None


def _backend_keys(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The dispatch keys that would have followed ours, or None for a call with no tensor."""
    keys = None
    for tensor in tensors_in((*args, *kwargs.values())):
        own = torch._C._dispatch_keys(tensor)
        keys = own if keys is None else keys | own
    return None if keys is None else keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
