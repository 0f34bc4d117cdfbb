"""All that an adapter may import from ledgerprobe. docs/adapters.md describes each name.

Importing it loads no torch until `Probe` is asked for, so an engine's profile can use it in any environment.
"""

from typing import TYPE_CHECKING, Any

import ledgerprobe
from ledgerprobe.emulator.workload import EmulatedWorkload
from ledgerprobe.engines import (
    DeviceWork,
    EngineProfile,
    HookPoint,
    OperatorCall,
    Remedy,
    ServerProfile,
    StepMarkPattern,
    WorkloadScript,
    places_of,
)
from ledgerprobe.probe.drafters import drafter_name, with_drafters
from ledgerprobe.probe.emulation import prepare_emulated_process
from ledgerprobe.probe.gaps import Gaps
from ledgerprobe.probe.hooks import Hooks
from ledgerprobe.probe.messages import give_up, say
from ledgerprobe.probe.observe.direct.inductor import inductor_kernel_digests
from ledgerprobe.probe.plans import record_tensorrt_plan
from ledgerprobe.probe.request_notes import RequestNotes
from ledgerprobe.probe.secrets import flatten, scrub
from ledgerprobe.probe.settings import is_emulated, is_probed
from ledgerprobe.store.records.model import CacheLayer, ExpertLayer
from ledgerprobe.store.records.plan import kept_arguments as tensorrt_arguments
from ledgerprobe.store.records.startup import CacheEvidence, Startup, nearest_cache_entry
from ledgerprobe.store.records.step import Phase, phase_of
from ledgerprobe.store.records.trace import Batch

if TYPE_CHECKING:
    from ledgerprobe.probe.api import Probe

__all__ = [  # noqa: RUF022
    # Declaring an engine
    "EngineProfile", "ServerProfile", "StepMarkPattern", "Batch", "Remedy", "OperatorCall", "DeviceWork",
    # Recording steps
    "is_probed", "Hooks", "Probe", "Phase", "phase_of", "CacheLayer", "ExpertLayer", "say",
    "with_drafters", "drafter_name", "RequestNotes",
    # Following an engine across releases
    "HookPoint", "places_of", "Gaps", "give_up",
    # Recording start-up
    "Startup", "flatten", "scrub", "CacheEvidence", "nearest_cache_entry", "inductor_kernel_digests",
    # The emulated GPU
    "is_emulated", "prepare_emulated_process", "WorkloadScript", "EmulatedWorkload",
    # TensorRT
    "record_tensorrt_plan", "tensorrt_arguments",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name != "Probe":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return ledgerprobe.Probe
