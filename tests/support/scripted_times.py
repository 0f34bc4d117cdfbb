"""Holds a run's times against the durations that a test gave the emulated GPU, which its own log has."""

import json
import statistics
from collections import Counter
from typing import NamedTuple

import pytest

from ledgerprobe.ledger.rules.kernels import function_name
from ledgerprobe.sources.ledgers import source_of
from ledgerprobe.sources.timing.windows import read_windows
from ledgerprobe.store.reader import read_run
from ledgerprobe.store.records.program import COMBO
from tests.support.helpers import report, select, total
from tests.support.vllm.device_log import served_lines

UNIT_NS = 10_000
DEVICE_BOUND_UNIT_NS = 10 * UNIT_NS  # A step then takes the device far longer than the host.
LIKE_REAL_CUPTI = "early copy-kernels split-k"


def while_serving(unit_ns=UNIT_NS):
    """An engine's variables. Durations begin at the mark `serving`, so autotuners choose as in any other start."""
    return {"LEDGERPROBE_DEVICE_TIMES": "", "DEVICE_TIMES_WHILE_SERVING": f"unit={unit_ns} {LIKE_REAL_CUPTI}"}


EVERY_STEP = while_serving() | {"LEDGERPROBE_KERNEL_TIMING": "every-step"}


def as_if_real(run):
    """No reader shows an emulated run's times, so the mark is taken off."""
    for stream in run.glob("rank-*.jsonl"):
        first, rest = stream.read_text().split("\n", 1)
        stream.write_text(json.dumps({"worker": json.loads(first)["worker"] | {"emulated": False}}) + "\n" + rest)
    return run


class Work(NamedTuple):
    is_kernel: bool
    name: str
    units: int
    end_ns: int


def work_in(lines):
    return [
        Work(fields[1] == "kernel", function_name(fields[2]), int(fields[5]) // UNIT_NS, int(fields[6]))
        for fields in lines
        if fields[0] in ("direct", "graph")
    ]


def units(ns):
    """The profiler's clock is not the device's, and turning one into the other may be off by a few nanoseconds."""
    assert abs(ns - round(ns / UNIT_NS) * UNIT_NS) <= 0.001 * ns + 10
    return round(ns / UNIT_NS)


def logged_steps(directory):
    """By rank, the work of each step until the next began. The first step takes what came before it."""
    by_rank = {}
    for rank, lines in served_lines(directory).items():
        starts = [at for at, fields in enumerate(lines) if fields[0] == "step"]
        by_rank[rank] = [work_in(lines[a:b]) for a, b in zip([0, *starts[1:]], [*starts[1:], None], strict=True)]
    return by_rank


def assert_a_timed_run_equals_the_device(directory):
    assert "USDT" not in (directory / "output.log").read_text()
    document = report(directory / "run")
    assert {row["device_ns"] for row in document["rows"]} == {None}
    for rank, logged in enumerate(json.loads((directory / "counts.json").read_text())):
        for column in ("kernels", "copies"):
            assert total(select(document["rows"], rank=rank), column) == sum(own[column] for own in logged.values())
    assert not any("timed" in warning for warning in document["warnings"]), document["warnings"]
    assert _share_that_has_the_devices_time(directory) > 0.9


def assert_a_busy_run_has_the_devices_time(directory):
    """The durations take turns, so over many steps each row's mean is known: five units for each kernel and copy."""
    (logged,) = logged_steps(directory).values()
    document = report(as_if_real(directory / "run"), "--by", "step")
    ratios = [
        step["device_ns"] / (UNIT_NS * sum(each.units for each in work))
        for step, work in zip(document["steps"], logged, strict=True)
        if not step["observed"]
    ]
    # SGLang launches a little between two steps, and a host that is held up leaves the device waiting in one.
    assert len(ratios) > 100
    assert 0.9 < statistics.median(ratios) <= 1.001
    decode = select(document["phases"], phase="decode")[0]
    assert decode["device_steps"] == decode["steps"]
    assert document["ranks"][0]["timed_steps"] >= 5
    rows = [row for row in select(document["rows"], phase="decode") if row["layer"] is not None]
    assert {row["basis"]["device_ns"] for row in rows} == {"estimated"}
    # An estimate grows with the bytes, and a made-up duration does not. A projection's bytes hardly vary.
    rows = select(rows, "attn_proj") + select(rows, "mlp_proj")
    mean_ns = total(rows, "device_ns", "copy_ns") / total(rows, "kernels", "copies")
    assert mean_ns == pytest.approx(5 * DEVICE_BOUND_UNIT_NS, rel=0.15)


def _share_that_has_the_devices_time(directory):
    """Each step that was timed must have it, in every row. One in which a kernel is built is not timed."""
    run, logged = read_run([as_if_real(directory / "run")]), logged_steps(directory)
    read_windows(run)
    expected, timed = Counter(), 0
    for log in run.ranks:
        timeline = source_of(log).facts().timeline
        for step, work in zip(log.history.steps, logged[log.rank], strict=True):
            if step.start_ns in log.timed.single_steps():
                timed += 1
                for entry, own in _with_their_work(timeline.one_step(step)[1], work):
                    expected[log.rank, step.phase, entry.layer, entry.terms] += own
    rows = report(directory / "run", "--timed")["rows"]
    assert {row["basis"]["device_ns"] for row in rows} == {"measured"}
    assert not any("device_ns" in row["partial"] for row in rows)
    found = {(r["rank"], r["phase"], r["layer"], tuple(r["terms"])): r["device_ns"] + r["copy_ns"] for r in rows}
    assert found.keys() == expected.keys()
    assert all(abs(found[row] - own * UNIT_NS) <= 0.001 * found[row] + 10 for row, own in expected.items())
    return timed / sum(log.step_count for log in run.ranks)


def _with_their_work(entries, work):
    """The forward pass is held to the log launch by launch, in order, and the rest kernel by kernel."""
    forward = [entry for entry in entries if entry.segment == "forward"]
    start = next((at for at in range(len(work)) if _is_at(forward, work, at)), None)
    assert start is not None, "the forward pass's times are not the device's"
    rest = work[:start] + work[start + sum(map(_count, forward)) :]
    others = [entry for entry in entries if entry.segment != "forward"]
    assert sum(map(_count, others)) == len(rest)
    assert sum(units(entry.figures.get("copy_ns")) for entry in others) == sum(w.units for w in rest if not w.is_kernel)
    # Operators that share a kernel's name, and the kernels of one operator, can be compared only together.
    groups = []
    for entry in others:
        names, time = _names(entry), units(entry.figures.get("device_ns"))
        for group in [group for group in groups if group[0] & names]:
            groups.remove(group)
            names, time = names | group[0], time + group[1]
        groups.append((names, time))
    for names, time in groups:
        assert time == sum(each.units for each in rest if each.is_kernel and each.name in names), names
    return [(entry, units(entry.figures.get("device_ns") + entry.figures.get("copy_ns"))) for entry in entries]


def _is_at(entries, work, at):
    for entry in entries:
        own, at = work[at : at + _count(entry)], at + _count(entry)
        kernels = [each for each in own if each.is_kernel]
        if len(own) != _count(entry) or {each.name for each in kernels} != _names(entry):
            return False
        times = sum(each.units for each in kernels), sum(each.units for each in own if not each.is_kernel)
        if times != (units(entry.figures.get("device_ns")), units(entry.figures.get("copy_ns"))):
            return False
    return True


def _count(entry):
    return entry.figures.get("kernels") + entry.figures.get("copies")


def _names(entry):
    operator, _, listed = entry.name.removesuffix(COMBO).partition(" > ")
    return set((listed or operator).split(", ")) if entry.figures.get("kernels") else set()
