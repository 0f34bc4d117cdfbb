"""Who ran, and the tensors and caches of the model that it ran."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

TensorKind = Literal["parameter", "buffer", "cache"]
FIRST_CALENDAR_NS = 10**18  # 2001; an earlier time is on some clock other than the calendar's
NUMBERED = re.compile(r"(?P<stack>(?:.*?\.)??)(?P<number>\d+)(?:\.|$)")  # as in model.layers.7.mlp
DRAFTER = "draft"  # begins the names of a drafter's modules
NOT_EMULATED = "values, device time, cuBLAS's and NCCL's own kernels, and autotuners' picks"


@dataclass(frozen=True)
class StartMark:
    """Places a worker's start among the others of its run, whatever the calendar's clock has done meanwhile."""

    number: int  # above that of every worker that the directory already held
    boot: str | None  # differs after each boot of its machine
    uptime_ns: int


@dataclass(frozen=True)
class Worker:
    """One rank of one engine."""

    engine: str
    engine_version: str | None
    model: str
    device: str
    rank: int
    world_size: int
    host: str
    started_ns: int  # since the epoch; steps count from here
    observe: str
    source: str | None = None  # the recording that it was imported from
    emulated: bool = False  # its device ran no kernel and took no time
    stand_ins: tuple[int, ...] = ()  # if only the first layers were started: which stands for each of the model's
    start_mark: StartMark | None = None
    device_uuid: str | None = None  # as NVML writes it

    @property
    def device_label(self) -> str:
        return f"emulated {self.device}" if self.emulated else self.device

    @property
    def not_real(self) -> str | None:
        return NOT_EMULATED if self.emulated else None


class NamedTensor(NamedTuple):
    names: tuple[str, ...]  # several when modules share it; operands refer to the first
    owner: str  # the class of the module that holds it
    kind: TensorKind
    bytes: int


@dataclass(frozen=True)
class CacheLayer:
    """What one attention or state-space module keeps between steps, on this rank."""

    module: str
    bytes_per_token: int = 0
    bytes_per_request: int = 0  # recurrent state
    window: int | None = None
    heads: int = 0
    kv_heads: int = 0
    key_size: int = 0
    value_size: int = 0


@dataclass(frozen=True)
class ExpertLayer:
    """A mixture of experts, whose stacked weights lie in `module`."""

    module: str
    experts: int
    held_experts: int  # on this rank
    per_token: int
    hidden: int  # these two leave out any padding of the stored weights
    width: int  # of one expert, on this rank
    gated: bool = True
    shared: int = 0  # experts that every token takes, where the counts above include them


@dataclass(frozen=True)
class Model:
    tensors: tuple[NamedTensor, ...] = ()
    caches: tuple[CacheLayer, ...] = ()
    experts: tuple[ExpertLayer, ...] = ()
    caches_known: bool = True  # False if the engine would not say which tensors are cache, or what a token takes


def stack_of_layers(tensors: Iterable[NamedTensor]) -> str | None:
    """What comes before a layer's number in its tensors' names.

    A model can hold other numbered stacks, such as a vision tower. Its layers are the heaviest one.
    """
    stacks: Counter[str] = Counter()
    for tensor in tensors:
        match = NUMBERED.match(tensor.names[0]) if tensor.names and tensor.kind == "parameter" else None
        if match:
            stacks[match["stack"]] += tensor.bytes
    return max(stacks, key=stacks.__getitem__, default=None)
