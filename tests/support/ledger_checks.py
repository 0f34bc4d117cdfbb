"""What the ledger of any engine on the emulated GPU is asked, and the bounds that its counts are held to."""

import json
from collections import Counter

import pytest

from ledgerprobe.ledger.figures import total as total_of
from ledgerprobe.ledger.rules.kernels import function_name
from ledgerprobe.sources.ledgers import source_of
from ledgerprobe.store.reader import read_run
from ledgerprobe.store.records.program import COMBO
from tests.support.helpers import checked_json, ledgerprobe, report, select, total

_CUBLAS = (
    "aten::mm",
    "aten::addmm",
    "aten::linear",
    "aten::matmul",
    "aten::bmm",
    "aten::_scaled_mm",
    "trtllm::cublas_mm",
    "trtllm::cublas_scaled_mm",
)
DECODE, PREFILL = ("--batch", 1, "--context", 64), ("--batch", 1, "--context", 100, "--phase", "prefill")


def budget(*arguments):
    return checked_json(ledgerprobe("budget", *arguments, "--format", "json").stdout, "budget")["rows"]


def layer_of(directory, number, size=DECODE):
    return select(budget(directory / "run", *size), layer=number)


def launches_in(directory, layer, phase="decode"):
    return report(directory / "run", "--by", "kernel", "--layer", layer, "--phase", phase, "--per", "step")["rows"]


def assert_counts_equal_the_devices(directory):
    """In every step, unless the ledger gives its count as a lower bound. Most steps must have no such mark."""
    document = report(directory / "run")
    for rank, logged in enumerate(json.loads((directory / "counts.json").read_text())):
        in_all = {column: sum(phase.get(column, 0) for phase in logged.values()) for column in logged["decode"]}
        assert total(select(document["phases"], rank=rank), "steps") == in_all["steps"]
        assert total(select(document["rows"], rank=rank), "graph_kernels") == in_all["graph_kernels"]
    assert len(document["ranks"]) == rank + 1
    is_exact = []
    for number, entries, on_device in _steps_beside_the_devices(directory):
        ours, copies = total_of(entries), on_device.pop("copy", 0)
        is_exact.append("kernels" not in ours.partial)
        if is_exact[-1]:
            assert ours.get("kernels") == sum(on_device.values()), f"step {number}"
            assert 0 <= copies - ours.get("copies") <= _hidden_copies(number, entries), f"step {number}"
        else:
            assert ours.get("kernels") <= sum(on_device.values()) and ours.get("copies") <= copies, f"step {number}"
    assert sum(is_exact) > 0.7 * len(is_exact)


def assert_each_kernel_equals_the_devices(directory):
    """In every step. Outside graphs the ledger knows a C++ kernel only by its operator, so those go by their number."""
    for number, entries, on_device in _steps_beside_the_devices(directory):
        ours, theirs = _kernels_in(entries), _by_function(on_device)
        if "kernels" in total_of(entries).partial:
            assert all(ours.pop(kind, 0) <= theirs.pop(kind, 0) for kind in ("native", "copy")), f"step {number}"
        assert 0 <= theirs.pop("copy", 0) - ours.pop("copy", 0) <= _hidden_copies(number, entries), f"step {number}"
        assert ours == theirs, f"step {number}"


def _steps_beside_the_devices(directory):
    ranks = read_run([directory / "run"]).ranks
    for log, logged in zip(ranks, json.loads((directory / "steps.json").read_text()), strict=True):
        timeline = source_of(log).facts().timeline
        for number, (step, on_device) in enumerate(zip(log.history.steps, logged, strict=True)):
            yield number, timeline.one_step(step)[1], on_device


def _hidden_copies(number, entries):
    """No operand shows that a library clears its workspace at its first call, or a long reduction its semaphore."""
    return (number == 0) + sum(entry.name == "aten::argmax" for entry in entries)


def _by_function(on_device):
    kernels = Counter()
    for name, count in on_device.items():
        kernels[function_name(name)] += count
    return kernels


def _kernels_in(entries):
    kernels = Counter()
    for entry in entries:
        operator, _, listed = entry.name.removesuffix(COMBO).partition(" > ")
        count = entry.figures.get("kernels")
        kernels["copy"] += entry.figures.get("copies")
        if listed:
            names = listed.split(", ")
            kernels.update(names if len(names) == count else dict.fromkeys(names, count))
        elif operator in _CUBLAS:
            kernels["emulated_cublas_gemm"] += count
        else:
            kernels["native" if "::" in operator and not entry.figures.get("graph_kernels") else operator] += count
    return +kernels


def assert_a_long_run_is_within_its_error(document, device_counts):
    """The model's passes are exact. Of the rest, the ledger must say truly how far it may be off.

    The run must have had `--kernel-timing`, without which the kernels of a sort are only a lower bound.
    """
    (logged,), totals = device_counts, document["totals"]
    in_all = {column: sum(phase[column] for phase in logged.values()) for column in logged["decode"]}
    assert document["ranks"][0]["overhead"]["skipped_observations"] == 0
    assert total(document["phases"], "observed_steps") < total(document["phases"], "steps") == in_all["steps"]
    assert totals["graph_kernels"] == in_all["graph_kernels"]
    assert totals["kernels"] == pytest.approx(in_all["kernels"], rel=0.02)
    for column in ("kernels", "copies"):
        # The stated error holds 19 times in 20, which would fail a test too often. Twice it is four standard errors.
        assert abs(totals[column] - in_all[column]) <= 2 * totals["sampling_error"][column]
    assert 0 < totals["sampling_error"]["kernels"] < 0.03 * totals["kernels"]
    assert not any(row["sampling_error"] for row in document["rows"] if row["layer"] is not None)
