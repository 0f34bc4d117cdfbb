"""What the ledger says that an operator launches outside a graph, against what the device logged."""

from collections import Counter

import pytest
import torch

from ledgerprobe import Probe
from tests.support.helpers import report

CALLS = {
    "upload": lambda t: t.host.to("cuda"),
    "download": lambda t: t.ids.cpu(),
    "literal": lambda t: torch.tensor([1, 2]),
    "item": lambda t: t.ids[0].item(),
    "on the host": lambda t: t.host + 1,
    "dense copy": lambda t: t.logits.clone(),
    "transposed copy": lambda t: t.logits.t().contiguous(),
    "strided copy": lambda t: t.logits[:, :8].copy_(t.logits[:, 8:16]),
    "copy onto itself": lambda t: t.logits[:, :8].copy_(t.logits[:, :8]),
    "cast": lambda t: t.logits.float(),
    "empty fill": lambda t: t.ids[:0].fill_(1),
    "sort": lambda t: t.ids.sort(stable=True),
    "sort of a vocabulary": lambda t: t.wide_logits[0].sort(),
    "sort of several": lambda t: t.logits.sort(),
    "sort of a large batch": lambda t: torch.empty(128, 50_000).sort(),
    "argmax": lambda t: t.logits.argmax(-1),
    "argmax of a large vocabulary": lambda t: torch.empty(2, 151_936).argmax(-1),
    "draw": lambda t: t.wide_logits[:1].multinomial(1),
    "draws": lambda t: t.wide_logits.multinomial(1),
    "draws from a large vocabulary": lambda t: torch.empty(2, 151_936).multinomial(1),
    "narrow index": lambda t: t.logits[t.ids],
    "narrow index of a write": lambda t: t.ids.index_put_((t.ids.clone(),), t.ids.clone()),
    "rows by columns": lambda t: t.logits[t.ids.long()[:, None], t.ids.long()],
    "join": lambda t: torch.cat([t.ids, t.ids]),
    "join of two dtypes": lambda t: torch.cat([t.ids, t.ids.long()]),
    "join of one": lambda t: torch.cat([t.ids]),
    "pad": lambda t: torch.nn.functional.pad(t.ids, (1, 0)),
    "pad each row": lambda t: torch.nn.functional.pad(t.logits, (1, 0)),
    "hand to a stream": lambda t: t.ids.record_stream(torch.cuda.current_stream()),
    "top 1": lambda t: t.logits.topk(1),
    "top 5": lambda t: t.logits.topk(5),
    "top 5 in float32": lambda t: t.wide_logits.topk(5),
    "scan": lambda t: t.ids.cumsum(0),
    "scan by row": lambda t: t.logits.cumsum(-1),
    "count": lambda t: (t.ids > 0).sum(),
    "where": lambda t: torch.where(t.ids > 0, 1, t.ids),
    "all of one": lambda t: (t.ids[:1] > 0).all(),
}


class Tensors:
    def __init__(self):
        self.host, self.ids = torch.ones(4, device="cpu"), torch.zeros(40, dtype=torch.int32)
        self.logits, self.wide_logits = torch.empty(4, 50_000, dtype=torch.bfloat16), torch.empty(4, 50_000)


def counted_and_logged(run, name, device_log, **options):
    tensors = Tensors()
    with Probe(torch.nn.Linear(1, 1), run, **options) as probe, torch.inference_mode():
        device_log()
        with probe.step([1]):
            CALLS[name](tensors)
    totals, logged = report(run)["totals"], Counter(fields[1] for fields in device_log())
    assert bool(logged) != (name in ("on the host", "empty fill", "hand to a stream", "copy onto itself"))
    return (totals["kernels"] or 0, totals["copies"] or 0), (logged["kernel"], logged["copy"]), totals["partial"]


@pytest.mark.parametrize("name", CALLS)
def test_a_timed_steps_kernels_and_copies_equal_the_devices(tmp_path, name, device_log):
    counted, logged, partial = counted_and_logged(tmp_path, name, device_log, kernel_timing=True)
    assert (counted, "kernels" in partial) == (logged, False)


@pytest.mark.parametrize("name", CALLS)
def test_without_one_they_are_the_devices_or_are_marked_as_a_lower_bound(tmp_path, name, device_log):
    counted, logged, partial = counted_and_logged(tmp_path, name, device_log)
    assert ("kernels" in partial) == name.startswith(("sort", "draw", "top"))
    if "kernels" in partial:
        assert all(ours <= theirs for ours, theirs in zip(counted, logged, strict=True))
    else:  # Blocks that share a long row clear a semaphore first, which no operand shows.
        assert counted == (logged[0], logged[1] - (name == "argmax of a large vocabulary"))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float4_e2m1fn_x2])
def test_an_fp4_products_inputs_are_packed_two_to_a_byte(tmp_path, dtype):
    library = torch.library.Library("_fp4", "FRAGMENT")
    library.define("cutlass_scaled_fp4_mm(Tensor(a!) out, Tensor a, Tensor b) -> ()")
    library.impl("cutlass_scaled_fp4_mm", lambda *_: None, "CUDA")
    model = torch.nn.Module()
    model.up_proj = torch.nn.Parameter(torch.empty(512, 256 // 2, dtype=dtype), requires_grad=False)
    out, packed = torch.empty(3, 512, dtype=torch.bfloat16), torch.empty(3, 256 // 2, dtype=dtype)
    with Probe(model, tmp_path) as probe, probe.step([3]):
        torch.ops._fp4.cutlass_scaled_fp4_mm(out, packed, model.up_proj)
    library._destroy()
    assert report(tmp_path)["totals"]["flops"] == 2 * 3 * 256 * 512
