"""How a TensorRT-LLM engine was built: its model, how that is shared out, and what is fused."""

from dataclasses import dataclass, field
from typing import Literal

from ledgerprobe.model.architecture import Architecture

Producer = Literal["norm", "attention", "activation"]


@dataclass(frozen=True)
class Fusions:
    """The defaults fuse nothing but attention, which is one plugin."""

    gate_with_up: bool = False
    gemm_with_activation: bool = False
    add_with_norm: bool = False
    embedding_with_norm: bool = False
    allreduce_with_norm: bool = False
    gemm_with_allreduce: bool = False
    gemm_with_bias: bool = True
    experts_gather_rows: bool = False  # or else a launch first copies each token to its experts
    experts_with_activation: bool = False
    qk_norms: bool = False
    rope_with_kv_write: bool = True
    rope_with_decode_attention: bool = True
    prefill_attention: bool = True  # or else two products around a softmax
    decode_attention: bool = True
    quantising: frozenset[Producer] = frozenset()  # kernels that write their output quantised


@dataclass(frozen=True)
class Build:
    model: Architecture  # one tensor-parallel shard of every layer
    experts: Architecture  # the same, unless attention is data-parallel and only the experts are sharded
    fusions: Fusions
    tensor_parallel: int
    pipeline_parallel: int
    expert_parallel: int = 1
    data_parallel: int = 1
    sharded_embedding: bool = False
    runs_in_pytorch: bool = False
    latent_attention: Literal["keys", "keys_and_queries"] | None = None  # what it compresses
    expert_input_bytes: float | None = None  # of an element, where a launch first quantises the experts' input
    knows_mlp_width: bool = True
    longest_prompt: int | None = None
    graph_sizes: tuple[int, ...] = ()  # decode batches that are replayed
    pads_to_graph: bool = False
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.pipeline_parallel > len(self.model.layers):
            raise ValueError(f"{len(self.model.layers)} layers do not fill {self.pipeline_parallel} stages")

    @property
    def world_size(self) -> int:
        return self.tensor_parallel * self.data_parallel * self.pipeline_parallel

    def stage_of(self, rank: int) -> range:
        """The rank's layers. Where they do not divide evenly, the first stages take one more."""
        stage = rank % self.world_size // (self.tensor_parallel * self.data_parallel)
        each, spare = divmod(len(self.model.layers), self.pipeline_parallel)
        return range(stage * each + min(stage, spare), (stage + 1) * each + min(stage + 1, spare))


def whole_number(value: object, name: str, limit: int = 10**8) -> int:
    if isinstance(value, str) and value.isdecimal() and len(value) < 10:  # the server takes a quoted number too
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < limit:
        raise ValueError(f"{name} is {str(value)[:40]!r}, not a whole number from 1 to {limit - 1:,}")
    return value
