"""Watches a segment run: dispatched operators, the insides of wrapper operators, and calls past the dispatcher."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ledgerprobe.probe.observe.call_log import CallLog, Notes, Scope
from ledgerprobe.probe.observe.call_sites import CallSites
from ledgerprobe.probe.observe.direct import tvm_ffi
from ledgerprobe.probe.observe.direct.watchers import DirectCalls
from ledgerprobe.probe.observe.mode_stack import ModeOnStack
from ledgerprobe.probe.observe.operators import Operator, describe
from ledgerprobe.probe.observe.signatures import Describe, Signature
from ledgerprobe.probe.observe.tensors import tensors_in
from ledgerprobe.probe.observe.undefined_tensors import with_placeholders

_PYTHON = torch._C.DispatchKey.Python
_WITHOUT_SCHEMAS = (tvm_ffi.NAMESPACE, "flashinfer::")


class Observer(TorchDispatchMode):
    """Runs every call as it would have run. An error of our own is kept in `error`, never raised at the caller."""

    supports_higher_order_operators = True

    def __init__(self, is_blind: bool = False) -> None:
        """A blind one leaves torch alone, and sees only the replays that it is told of."""
        super().__init__()
        self.is_blind = is_blind
        self.recording: CallLog | None = None  # None lets calls pass
        self.error: Exception | None = None
        self.module_names: Collection[str] = ()
        # Wrappers whose kernels are all seen, and reach the listed tensors through a table of their addresses.
        self.table_operators: set[str] = set()
        self.allocating_operators: set[str] = set()  # Nothing else tells them from wrappers of an unseen kernel.
        self.address_copies: set[str] = set()  # operators that copy between the addresses in tables on the host
        self.scope = Scope()
        self.thread: int | None = None  # None while stopped
        self.depth = 0  # of the watched calls that are under way
        self.call_sites = CallSites()
        self.direct_calls = DirectCalls(self._watch_direct_call)
        self.stack = ModeOnStack(self, self.direct_calls.unpatch)
        self._inside_launch = False
        self._operators: dict[int, Operator] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Without this, a torch.compile function called under the mode runs eagerly from then on.
        return True

    def start(self) -> None:
        self.thread = get_ident()
        if not self.is_blind:
            self.stack.enter()
            self.direct_calls.patch()

    def stop(self) -> None:
        self.recording, self.scope, self.thread = None, Scope(), None
        self.stack.leave()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operator = self._operators.get(id(func)) or self._try(self._describe, func)
        if operator is None or operator.never_launches or operator.signature.name in self.allocating_operators:
            return func(*args, **kwargs)
        if operator.is_wrapper and (keys := self._try(_backend_keys, args, kwargs)) is not None:
            return self._run_wrapper(operator, partial(func.redispatch, keys), args, kwargs)
        result = self._run_launch(operator.launch if kwargs else operator.signature, func, args, kwargs)
        return with_placeholders(result) if operator.returns_tensor_list else result

    def _describe(self, func: Any) -> Operator | None:
        if not isinstance(func, torch._ops.OpOverload):
            return None
        self._operators[id(func)] = describe(func)  # whose own cache keeps `func`, and so its id
        return self._operators[id(func)]

    def replay(self, graph: Notes, replay: Callable[[], Any]) -> Any:
        return self._run_launch(graph, replay, (), {})

    def _watch_direct_call(
        self, what: Signature | Describe, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if self.thread != get_ident():
            return call(*args, **kwargs)
        return self._run_launch(what, call, args, kwargs)

    def _run_launch(
        self,
        what: Signature | Describe | Notes,
        call: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        # This runs for each of a start-up's 100,000 launches, hence no helpers.
        recording, outer = self.recording, self._inside_launch
        if outer or (recording and recording.disturbed):
            recording = None
        meter = recording.meter if recording else None
        try:
            begun = meter.begin() if meter else None
        except Exception as error:
            meter = None
            self._fail(error)
        self._inside_launch = True  # an autotuner, for one, clones operands and launches trials
        self.depth += 1
        started_ns = perf_counter_ns()
        try:
            result = call(*args, **kwargs)
        finally:
            reading = elapsed_ns = perf_counter_ns() - started_ns
            self._inside_launch = outer
            self.depth -= 1
            try:
                if meter:
                    reading = meter.end(begun)
            except Exception as error:
                self._fail(error)
        if recording and recording is self.recording and not recording.disturbed:
            recording.engine_ns += elapsed_ns
            try:
                if isinstance(what, Signature):
                    is_launch = recording.add(what, args, result, self.scope, reading)
                    if not is_launch and what.name in self.address_copies:
                        recording.add_copy(what.name, reading)
                        is_launch = True
                elif isinstance(what, Notes):
                    recording.add_replay(what, reading)
                    is_launch = False  # Its launches have the sites at which they were captured.
                else:
                    is_launch = recording.add(*what(args, kwargs, result), result, self.scope, reading)
                if is_launch:
                    recording.locate_last(self.call_sites.locate)
            except Exception as error:
                self._fail(error)
        return result

    def _run_wrapper(
        self, operator: Operator, body: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        recording, outer = self._live_recording(), self.scope
        calls = len(recording.calls) if recording else 0
        self._try(self._note_scope_change)
        module = self._try(self._module_among, (*args, *kwargs.values()))
        self.scope = Scope((*outer.wrappers, operator.signature.name), module or outer.module)
        meter = recording.meter if recording else None
        begun, started_ns = self._try(meter.begin) if meter else None, perf_counter_ns()
        self.depth += 1
        try:
            try:
                # A compiled function inside the body keeps its guards only under both of these.
                with torch.overrides.enable_reentrant_dispatch():
                    result = self.stack.reenter(partial(body, *args, **kwargs))
            finally:
                reading = self._try(meter.end, begun) if meter else perf_counter_ns() - started_ns
            call = (args, kwargs, result)
            if operator.signature.name in self.table_operators:
                if recording and recording is self.recording and len(recording.calls) > calls:
                    self._try(recording.add_operands, operator.tensor_lists, operator.launch(args, kwargs, result)[1])
            # A wrapper that wrote something with no launch in sight called a kernel that we cannot see.
            elif recording and recording is self.recording and self._saw_no_schema(recording, calls, operator, call):
                inner, self.scope = self.scope, self.scope._replace(wrappers=outer.wrappers)
                if self._try(self._add_opaque, recording, operator, call, reading):
                    return result
                self.scope = inner
            self._try(self._note_scope_change)
            return result
        finally:
            self.scope = outer
            self.depth -= 1

    def _saw_no_schema(self, recording: CallLog, earlier: int, operator: Operator, call: tuple[Any, Any, Any]) -> bool:
        if len(recording.calls) == earlier + 1 and self._try(self._says_as_much, recording, operator, call):
            recording.drop_last()
        return len(recording.calls) == earlier

    def _says_as_much(self, recording: CallLog, operator: Operator, call: tuple[Any, Any, Any]) -> bool:
        """A wrapper's schema is surer than a library's names, unless the wrapper fetched weights or a cache itself."""
        called, scope, _ = recording.calls[-1]
        if not called.name.startswith(_WITHOUT_SCHEMAS) or scope != self.scope or recording.disturbed:
            return False
        return operator.wrote_something(*call) and not recording.last_has_more_of_model(operator.launch(*call)[1])

    def _add_opaque(self, recording: CallLog, operator: Operator, call: tuple[Any, Any, Any], reading: Any) -> bool:
        if recording.disturbed or not operator.wrote_something(*call):
            return False
        is_launch = recording.add(*operator.launch(*call), call[2], self.scope, reading)
        if is_launch:
            recording.locate_last(self.call_sites.locate)
        return is_launch

    def _note_scope_change(self) -> None:
        """So that a graph's unclaimed nodes can be given the scope in which they were made."""
        if (recording := self._live_recording()) and (meter := recording.meter):
            recording.scope_changes.append((len(recording.calls), meter.end(meter.begin()), self.scope))

    def _module_among(self, values: Sequence[Any]) -> str | None:
        # Only a module's own name is kept: any other string might be the user's data.
        names = (getattr(value, "value", value) for value in values)
        return next((name for name in names if isinstance(name, str) and name in self.module_names), None)

    def _live_recording(self) -> CallLog | None:
        recording = self.recording
        return None if recording is None or recording.disturbed or self._inside_launch else recording

    def _try(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except Exception as error:
            self._fail(error)
            return None

    def _fail(self, error: Exception) -> None:
        self.error, self.recording = self.error or error, None


def _backend_keys(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The dispatch keys that would have followed ours, or None for a call with no tensor."""
    keys = None
    for tensor in tensors_in((*args, *kwargs.values())):
        own = torch._C._dispatch_keys(tensor)
        keys = own if keys is None else keys | own
    return None if keys is None else keys & torch._C._dispatch_keyset_full_after(_PYTHON)
