"""What an adapter declares about its engine. It is plain data, which loads without the engine or torch."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ledgerprobe.store.records.program import Extent, Operand
from ledgerprobe.store.records.trace import Batch

ENTRY_POINT_GROUP = "ledgerprobe.engines"


@dataclass(frozen=True)
class ServerProfile:
    """How to recognise the engine's OpenAI-compatible server, and how `attach` has it profile itself."""

    command: str  # a regular expression, searched in the command's words without their folders, joined by spaces
    port: int = 8000  # where it listens without --port
    api_key_variable: str | None = None
    owner: str | None = None  # `owned_by` in its /v1/models
    how_to_enable_profiling: str | None = None
    # A regular expression for the option that names its traces' folder. None if the request's `output_dir` does.
    trace_directory_option: str | None = None
    # More fields for /start_profile, from a prefix for the traces' names and the most steps to profile.
    profile_request: Callable[[str, int], Mapping[str, object]] | None = None
    frontend_trace: str | None = None  # part of the name of a trace that holds no launches
    stops_at_step_limit: bool = False  # and then answers /stop_profile with an error


@dataclass(frozen=True)
class WorkloadScript:
    """What `emulate` runs with the engine's Python. It starts the engine and serves the `EmulatedWorkload`."""

    module: str
    echoed_errors: str = "(?!)"  # a regular expression for errors that only say that another process has failed
    is_default: bool = False  # where several engines are installed
    for_a_quick_start: Sequence[str] = ()  # engine arguments, for `doctor`'s trial


@dataclass(frozen=True)
class StepMarkPattern:
    """The name of a profiler range that the engine puts around a step."""

    pattern: str  # a regular expression for the start of the name, in which each `{n}` stands for a number
    read: Callable[..., Batch]  # gets those numbers
    verifies_drafts: bool = False


@dataclass(frozen=True)
class Remedy:
    """A change of the engine's settings. The first remedy that its conditions allow is suggested.

    A condition names a setting that the run recorded, or one of `platform` (cuda, rocm, cpu or unknown), `gpu`,
    `engine_version`, `phase`, `replays_graphs` and `products_quantise`. Its value may give alternatives, as in
    "cuda|rocm", and it also matches an item of a list. A remedy's cause is the kind of a finding. A slow kernel's is
    `slow_experts`, or `slow_` and its term.
    """

    text: str
    unless: Mapping[str, str] = field(default_factory=dict)  # any of these rules it out
    only_if: Mapping[str, str] = field(default_factory=dict)


class DeviceWork(NamedTuple):
    """What one call of an operator launches."""

    kernels: int
    copies: int = 0
    has_more: bool = False  # how many more depends on what the operands do not show


class OperatorCall(NamedTuple):
    operands: Sequence[Operand]
    extents: Sequence[Extent]  # one for each operand
    experts: int  # the model's

    def given(self, argument: str) -> list[Extent]:
        """The extents of the tensors that were passed as this argument. Those that were returned are `result`."""
        return [e for o, e in zip(self.operands, self.extents, strict=True) if o.argument == argument]


@dataclass(frozen=True)
class HookPoint:
    """A row of an adapter's table of hooks. `before`, `after` and `on_error` name the methods that it calls."""

    owner: str  # the name under which the adapter passes the object that has the function
    function: str
    without_it: str | None  # what a run then lacks; None for a function that only some releases have
    before: str | None = None
    after: str | None = None
    on_error: str | None = None
    around_block: bool = False
    defined_in: Sequence[str] = ()  # the places of its class or module, where `doctor` can look with no engine running
    only_while: str | None = field(default=None, kw_only=True)  # names a collection; while it is empty, nothing is done


def places_of(table: Iterable[HookPoint]) -> dict[str, list[str]]:
    """For a profile's `hook_points`."""
    return {
        f"{point.owner}.{point.function}": [
            f"{home}{'.' if ':' in home else ':'}{point.function}" for home in point.defined_in
        ]
        for point in table
        if point.without_it and point.defined_in
    }


@dataclass(frozen=True)
class EngineProfile:
    """docs/adapters.md describes each field."""

    name: str  # as runs record it
    title: str = ""  # as messages spell it

    # Recording. A place is written "module:attribute".
    installers: Mapping[str, str] = field(default_factory=dict)  # by module: the function to call once it is imported
    kv_cache_attribute: str = "kv_cache"
    library_calls: Mapping[str, str] = field(default_factory=dict)  # by place: the name of the launch
    table_operators: Collection[str] = ()
    allocating_operators: Collection[str] = field(default=(), kw_only=True)
    address_copies: Collection[str] = field(default=(), kw_only=True)
    calls_tvm_ffi: bool = field(default=False, kw_only=True)  # has no effect: every engine's calls are watched

    # `doctor`
    distribution: str | None = None
    hook_points: Mapping[str, Sequence[str]] = field(default_factory=dict)  # each with the places where it may be

    # `warm-cold`, `attach` and emulation
    server: ServerProfile | None = None
    compile_caches: Mapping[str, str] = field(default_factory=dict)  # by variable: a name for its folder
    emulator_variables: Mapping[str, str | None] = field(default_factory=dict)  # None unsets one
    workload_script: WorkloadScript | None = field(default=None, kw_only=True)

    # Reading runs and traces
    step_marks: Sequence[StepMarkPattern] = ()  # the most telling first
    any_step_mark: str | None = None
    whole_step_ranges: Collection[str] = field(default=(), kw_only=True)
    input_prep_ranges: Collection[str] = field(default=(), kw_only=True)
    added_to_request_ids: str | None = field(default=None, kw_only=True)  # a pattern
    operator_namespaces: Collection[str] = ()
    rules: Path | None = None
    operator_kernels: Mapping[str, Callable[[OperatorCall], DeviceWork]] = field(default_factory=dict)
    remedies: Mapping[str, Sequence[Remedy]] = field(default_factory=dict)  # by a finding's cause


@cache
def installed_profiles() -> tuple[EngineProfile, ...]:
    """In the order of their names. An adapter that cannot be loaded is left out, with a warning."""
    from importlib.metadata import entry_points  # slow to import, and an engine's process never needs it

    profiles = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            if not isinstance(profile := entry.load(), EngineProfile):
                raise TypeError(f"{entry.value} is not an EngineProfile")
            profiles[profile.name] = profile
        except Exception as error:
            print(f"ledgerprobe: the adapter {entry.name} is left out: {error!r}", file=sys.stderr)
    return tuple(profiles[name] for name in sorted(profiles))


@cache
def input_prep_ranges() -> frozenset[str]:
    """Those of every engine, since a recording need not say which made it."""
    return frozenset(name for profile in installed_profiles() for name in profile.input_prep_ranges)
