"""Keeps what a KV connector moves apart from the model's work, and notes the bytes that no operand shows."""

import sys
from typing import Any

from ledgerprobe.adapter import Gaps, Probe

# vLLM calls the first three from inside the forward pass.
_CALLS = (
    "start_load_kv", "wait_for_layer_load", "save_kv_layer", "finish_forward", "wait_for_save", "handle_preemptions",
    "get_transfer_results", "get_finished",
)  # fmt: skip
_OFFLOADING = "vllm.v1.kv_offload.cpu.engines.torch"


def hook_connector(probe: Probe, gaps: Gaps) -> None:
    connector = gaps.read("a KV connector's work apart from the layers'", _connector)
    if connector is None:
        return
    for name in _CALLS:
        probe.keep_out_of_passes(connector, name, "kv_transfer")

    def after_batch(_result: None, _stream: Any, batch: Any, count: int) -> None:
        moved = gaps.read("a KV connector's bytes", lambda: int(batch.sizes[:count].sum()))
        probe.note_transfer("offloaded blocks", moved)

    def after_statistics(statistics: Any) -> None:
        if moved := gaps.read("a KV connector's bytes", lambda: bytes_sent(statistics)):
            probe.note_transfer("blocks over the network", moved)
        for name in unseen:
            probe.note_transfer(name, None)

    copies = getattr(sys.modules.get(_OFFLOADING), "TorchCopyStream", None)
    understood: tuple[str, ...] = ("Example", "Nixl")
    if probe.hooks.add(copies, "submit", after=after_batch):
        understood += ("Offloading",)
    names = (type(each).__name__ for each in getattr(connector, "_connectors", [connector]))
    unseen = [name for name in names if not name.startswith(understood)]
    probe.hooks.add(connector, "get_kv_connector_stats", after=after_statistics)
    for name in unseen:
        probe.warn(f"{name} may move cache that no operand shows, so the bytes of `kv_transfer` are partial")


def _connector() -> Any:
    from vllm.distributed import kv_transfer

    return kv_transfer.get_kv_transfer_group() if kv_transfer.has_kv_transfer_group() else None


def bytes_sent(statistics: Any) -> int:
    """NIXL launches nothing, but lists the transfers that have ended since it was last asked."""
    data = getattr(statistics, "data", {})
    of_parts = sum(bytes_sent(part) for part in data.values() if hasattr(part, "data"))  # under a MultiConnector
    return int(sum(data.get("bytes_transferred", ()))) + of_parts
