"""Who ran, and the tensors and caches of the model that it ran."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Literal, NamedTuple

TensorKind = Literal["parameter", "buffer", "cache"]
FIRST_CALENDAR_NS = 10**18  # 2001; an earlier time is on some clock other than the calendar's
NUMBERED = re.compile(r"(?P<stack>(?:.*?\.)??)(?P<number>\d+)(?:\.|$)")  # as in model.layers.7.mlp
DRAFTER = "draft"  # begins the names of a drafter's modules
_ATTENTION = re.compile("attn|attention")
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
    path: str | None = None  # among the model's modules, if that is not the name that operators are given for it
    is_causal: bool = True  # An embedding model's attention is not, and keeps no cache.
    is_borrowed: bool = False  # It reads another layer's cache, and writes none.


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
    replicas: int = 1  # the copies of attention whose tokens they serve


@dataclass(frozen=True)
class Model:
    tensors: tuple[NamedTensor, ...] = ()
    caches: tuple[CacheLayer, ...] = ()
    experts: tuple[ExpertLayer, ...] = ()
    caches_known: bool = True  # False if the engine would not say which tensors are cache, or what a token takes


def stack_of_layers(tensors: Iterable[NamedTensor], of_drafter: bool = False) -> str | None:
    """What comes before a layer's number in its tensors' names.

    A model can hold other numbered stacks, such as a vision tower. Its layers are the heaviest that keeps a cache.
    """
    stacks: Counter[str] = Counter()
    with_caches = set()
    for tensor in tensors:
        for name in tensor.names[: None if tensor.kind == "cache" else 1]:
            match = NUMBERED.match(name)
            if match and tensor.kind == "cache":
                with_caches.add(match["stack"])
            elif match and tensor.kind == "parameter" and name.startswith(DRAFTER) == of_drafter:
                stacks[match["stack"]] += tensor.bytes
    return max(stacks, key=lambda stack: (stack in with_caches, stacks[stack]), default=None)


def encoders_of(tensors: Sequence[NamedTensor]) -> tuple[str, ...]:
    """How the names of encoders' tensors begin. An encoder is a module beside the layers' with attention blocks."""
    own, roots = (stack_of_layers(tensors) or "").split("."), set()
    for name in (tensor.names[0] for tensor in tensors if tensor.kind == "parameter" and tensor.names):
        match = NUMBERED.match(name)
        if match and _ATTENTION.search(name, match.end()) and not name.startswith(DRAFTER):
            parts = match["stack"].split(".")
            shared = sum(takewhile(bool, map(eq, own, parts)))
            if shared < len(parts) - 2:
                roots.add(".".join([*parts[: shared + 1], ""]))
    return tuple(sorted(roots))
