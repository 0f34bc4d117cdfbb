"""Made-up traces with unknown step marks, broken events and missing kernels."""

import json

import pytest

from tests.support.helpers import diff, ledgerprobe, report, select, total
from tests.support.made_up_traces import LAYERS, Trace, forward, head, layer

STEP = forward(2) + head(2)
DECODE = "step[DECODE bs=2]"


def marked(*marks, **header):
    trace = Trace(**header)
    for mark in marks:
        (trace.mark(mark) if mark else trace).replay(STEP)
    return trace


def steps_of(document):
    return {phase["phase"]: phase["steps"] for phase in document["phases"]}


def kernels_of(trace):
    return [event for event in trace.events if event["cat"] == "kernel"]


@pytest.fixture
def reported(tmp_path):
    return lambda trace: report(trace.write(tmp_path / "trace"), "--by", "term")


@pytest.mark.parametrize(
    ("mark", "phase", "warning"),
    [
        ("step[MIXED bs=3]", "mixed", None),
        ("step[TARGET_VERIFY bs=3]", "unknown", None),
        ("step[NEW_MODE bs=3]", "unknown", "'step[NEW_MODE bs=3]' are not known"),
        ("execute_context_1[7]_generation_2[2]", "unknown", "are not known"),
        ("[Executor] _forward_step 9: other words", "unknown", "are not known"),
        ("a mark of no known form", "unknown", "2 steps have no mark"),
    ],
)
def test_an_unknown_mark_starts_a_step(reported, mark, phase, warning):
    document = reported(marked(DECODE, mark, DECODE, mark))
    assert steps_of(document) == {"decode": 2, phase: 2}
    assert select(document["launches"], phase="decode")[0]["kernels"] == 2 * len(STEP)
    assert [warning in each for each in document["warnings"]] == [True] * bool(warning)


def test_verifying_steps_decode_and_hold_their_drafts(reported):
    trace, draft = Trace(), layer(2) + layer(2)[:1] + head(2)
    for _ in range(3):
        trace.mark("step[TARGET_VERIFY bs=2]").replay(STEP)
        trace.mark("step[DRAFT_EXTEND bs=2]").replay(draft).mark(DECODE).replay(draft)
    document = reported(trace)
    assert (steps_of(document), document["ranks"][0]["layers"]) == ({"decode": 3}, LAYERS)
    assert total(select(document["rows"], "draft"), "kernels") == 6 * len(draft)


def test_a_mark_that_is_too_long_swallows_no_other(reported):
    trace = marked(DECODE, DECODE, DECODE)
    trace.events[0]["dur"] = 10**9
    assert steps_of(reported(trace)) == {"decode": 3}


@pytest.mark.parametrize("place", [0, 50, 10**6], ids=["first", "within", "last"])
@pytest.mark.parametrize("chunk", [700, 1 << 21])
@pytest.mark.parametrize(
    "broken",
    [
        '{"ph": "X", "cat": "python_function", "name": "{"mode": "demo"}(3): call", "ts": 1, "dur": 2}',
        '{"name": "one " quote", "ph": "X", "cat": "python_function", "ts": 1, "dur": 2}',
        r'{"ph": "X", "cat": "python_function", "name": "C:\Users\me.py", "ts": 1, "dur": 2}',
        '{"ph": "X", "cat": "cpu_op", "name": "aten::fill_", "ts": 1, "dur": 1, "args": {"v": -Infinity}}',
        '{"ph": "X", "cat": "gpu_memcpy", "name": "Memcpy", "ts": 1, "dur": 0, "args": {"GB/s": inf}}',
        '{"ph": "X", "cat": "cpu_op", "name": "unclosed", "args": {"a": [1, 2',
        '{"ph": "X", "cat": "kernel", "name": "k", "ts": 1e300, "dur": 1}',
        '{"ph": "X", "cat": "kernel", "name": "k", "ts": 0.000, "dur": 0.000}',
        '{"ph": "X", "cat": "kernel", "name": "k", "ts": 5, "dur": -1}',
        "null",
        '{"ph": "X", "cat": "cpu_op", "args": ' + "[" * 2000 + "]" * 2000 + "}",
    ],
    ids=range(11),
)
def test_one_broken_event_is_counted_and_loses_nothing_else(tmp_path, monkeypatch, broken, chunk, place):
    monkeypatch.setattr("ledgerprobe.sources.input_file._CHUNK_BYTES", chunk)
    trace = marked(DECODE, DECODE)
    expected = report(trace.write(tmp_path / "trace"))
    events = list(map(json.dumps, trace.events))
    events.insert(place, broken)
    (tmp_path / "trace").write_text(f'{{"traceEvents": [{",".join(events)}], {json.dumps(trace.header)[1:]}')
    assert report(tmp_path / "trace") == {**expected, "warnings": ["rank 0: 1 broken or impossible event was skipped"]}


def test_a_broken_header_field_loses_no_other(tmp_path):
    path = marked(DECODE, traceName="NAME", distributedInfo={"rank": 3}).write(tmp_path / "trace")
    path.write_text(path.read_text().replace("NAME", r"C:\Users"))
    document = report(path)
    assert (document["ranks"][0]["rank"], document["totals"]["kernels"]) == (3, len(STEP))
    assert "H100" in document["run"]["device"]


@pytest.mark.parametrize("step", range(3))
def test_a_broken_launch_call_leaves_its_kernels_in_their_step(reported, step):
    trace = marked(DECODE, DECODE, DECODE)
    whole = reported(trace)
    select(trace.events, name="cudaGraphLaunch")[step]["ts"] = "?"
    document = reported(trace)
    assert (document["phases"], document["launches"][0]["graph_steps"]) == (whole["phases"], 3)


def test_a_kernel_that_outlasts_later_ones_is_ended_at_the_next(reported):
    trace = marked(DECODE, DECODE)
    (whole,) = reported(trace)["phases"]
    kernels_of(trace)[20]["dur"] = 1_500_000
    document = reported(trace)
    assert (document["phases"][0]["wall_ns"], document["totals"]["kernels"]) == (whole["wall_ns"], 2 * len(STEP))
    assert "outlasts later ones on its stream" in document["warnings"][0]

    kernels_of(trace)[20]["args"]["stream"] = 9
    assert reported(trace)["totals"]["device_ns"] > 1_500_000_000


@pytest.mark.parametrize("after_replay", [head(2), []], ids=["eager head", "all in the graph"])
def test_replays_without_kernels_are_not_eager_and_have_no_idle_time(reported, after_replay):
    trace = Trace()
    for step in range(10):
        trace.decode(2).replay(forward(2) * (step < 2)).eager(after_replay)
        trace.now += 200
    document = reported(trace)
    assert (document["launches"][0]["graph_steps"], document["launches"][0]["eager_steps"]) == (10, {})
    assert [document["phases"][0][name] for name in ("steps", "wall_ns", "idle_ns")] == [10, None, None]
    assert (document["bounds"][0]["limit"], document["bounds"][0]["basis"]) == ("unknown", None)
    assert {"kernels", "device_ns"} <= set(document["totals"]["partial"])
    assert all("kernels" in row["partial"] for row in select(document["rows"], layer=1))
    assert not any(finding["shares"]["time"] for finding in document["findings"])
    assert ["graph launches are missing" in warning for warning in document["warnings"]] == [True]


@pytest.mark.parametrize(("whole_steps", "compared"), [(2, ["decode"]), (0, [])])
def test_a_diff_takes_only_the_steps_that_have_their_kernels(tmp_path, whole_steps, compared):
    for name, kept in (("whole", 10), ("short", whole_steps)):
        trace = Trace()
        for step in range(10):
            trace.decode(2).replay(forward(2) * (step < kept)).eager(head(2))
        trace.write(tmp_path / name)
    document = diff(tmp_path / "whole", tmp_path / "short")
    assert [step["phase"] for step in document["ranks"][0]["steps"]] == compared
    assert not select(document["changes"], kind="row")


@pytest.mark.parametrize("times", [{"dur": None}, {"ts": -(10**7)}], ids=["no duration", "before its launch"])
def test_one_lost_kernel_of_a_replay_is_not_taken_for_idle_time(reported, times):
    trace = marked(*[DECODE] * 5)
    (whole,) = reported(trace)["phases"]
    kernels_of(trace)[60] |= times
    document = reported(trace)
    assert [document["phases"][0][name] for name in ("steps", "wall_ns", "idle_ns")] == [5, whole["wall_ns"], None]
    assert (document["totals"]["kernels"], document["bounds"][0]["basis"]) == (5 * len(STEP) - 1, None)


def test_a_host_function_is_no_lost_kernel(reported):
    trace = marked(DECODE)
    trace.call("cudaLaunchHostFunc")
    document = reported(trace)
    assert (document["bounds"][0]["basis"], document["warnings"]) == ("measured", [])


@pytest.mark.parametrize(
    ("mark", "change", "steps"),
    [
        ("step[EXTEND bs=1 toks=9]", {}, [(0, "prefill", 1), (0, "decode", 2)]),
        (DECODE, {"baseTimeNanoseconds": 10**9}, [(0, "decode", 3)]),
        (DECODE, {}, [(0, "decode", 2), (1, "decode", 1)]),
        (DECODE, {"baseTimeNanoseconds": 10**9, "host_name": "other"}, [(0, "decode", 2), (1, "decode", 1)]),
    ],
    ids=["another phase", "later", "at the same time", "another host"],
)
def test_two_files_of_one_worker_are_one_rank(tmp_path, mark, change, steps):
    rank = {"distributedInfo": {"rank": 0, "world_size": 1}}
    files = marked(DECODE, DECODE, **rank).write(tmp_path / "a"), marked(mark, **rank, **change).write(tmp_path / "b")
    ledgerprobe("import", *files, "-o", tmp_path / "run")
    for path in (tmp_path / "run", tmp_path):
        assert [(phase["rank"], phase["phase"], phase["steps"]) for phase in report(path)["phases"]] == steps
