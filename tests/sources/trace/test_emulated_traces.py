"""A trace that was made on the emulated GPU keeps its launches, and none of its made-up times."""

import json
import shutil

import pytest

from ledgerprobe.sources.input_file import InputFile
from ledgerprobe.sources.trace.kineto.reader import read_kineto
from ledgerprobe.store.reader import read_run
from tests.support.helpers import diff, ledgerprobe, report, select
from tests.support.made_up_traces import CONFIG, Trace, forward, head

EMULATED_CONTEXT, REAL_CONTEXT = int.from_bytes(b"EMUL", "big"), 1
STEPS = 6


def write(path, context, slowdown=1):
    """It has a stall and an impossibly long kernel, of which a real trace is warned."""
    trace = Trace()
    for step in range(STEPS):
        trace.now += 50_000 * (step == 3)
        trace.decode(2).eager(forward(2) + head(2))
    kernels = select(trace.events, cat="kernel")
    for kernel in kernels:
        kernel["args"] |= {"context": context, "stream": 7}
        kernel["ts"], kernel["dur"] = kernel["ts"] * slowdown, 2 * slowdown
    kernels[5]["dur"] = 900
    return trace.write(path)


@pytest.fixture
def emulated(tmp_path):
    return write(tmp_path / "emulated.json", EMULATED_CONTEXT)


@pytest.fixture
def real(tmp_path):
    return write(tmp_path / "real.json", REAL_CONTEXT)


def is_time(key):
    return key.endswith(("_ns", "_per_second"))


def times_in(rows):
    return [value for row in rows for key, value in row.items() if is_time(key) and value is not None]


def without_times(rows):
    return [{key: value for key, value in row.items() if not is_time(key) and key != "basis"} for row in rows]


def test_the_reader_recognises_it_and_keeps_its_durations(emulated, real):
    (made_up,), (measured,) = (read_kineto(InputFile(path)) for path in (emulated, real))
    assert (made_up.emulated, measured.emulated) == (True, False)
    assert list(made_up.timeline.events) == list(measured.timeline.events)


def test_no_time_is_stored(emulated, tmp_path):
    ledgerprobe("import", emulated, "-o", tmp_path / "run")
    (log,) = read_run([tmp_path / "run"]).ranks
    assert log.worker.emulated and len(log.traced_steps) == STEPS
    for step in log.traced_steps:
        assert {*step.times_ns, step.wall_ns, step.busy_ns, step.stall_ns, step.queued_ns, step.waits_ns} == {None}


def test_its_report_is_a_real_traces_without_the_times(emulated, real):
    made_up, measured = report(emulated), report(real)
    assert (made_up["run"]["emulated"], measured["run"]["emulated"]) == (True, False)
    for part in ("rows", "phases"):
        assert times_in(made_up[part]) == [] != times_in(measured[part])
    assert without_times(made_up["rows"]) == without_times(measured["rows"])
    assert (made_up["warnings"], len(measured["warnings"])) == ([], 2)


@pytest.mark.parametrize(
    "command",
    [
        *(("report", "--format", name) for name in ("table", "json", "csv", "html", "markdown", "folded")),
        ("report", "--by", "kernel"),
        ("report", "--by", "step"),
        ("report", "--by", "step", "--format", "json"),
        ("budget", "--gpu", "H100", "--batch", 2, "--context", 100),
    ],
    ids=lambda command: " ".join(map(str, command)),
)
def test_nothing_that_is_shown_follows_the_durations(tmp_path, monkeypatch, command):
    def shown(context, slowdown):
        shutil.rmtree("run", ignore_errors=True)
        write(tmp_path / "trace.json", context, slowdown)
        ledgerprobe("import", "trace.json", "--model", "config.json", "--context", 100, "-o", "run")
        return ledgerprobe(command[0], "run", *command[1:]).stdout

    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    assert shown(EMULATED_CONTEXT, 1) == shown(EMULATED_CONTEXT, 3)
    assert shown(REAL_CONTEXT, 1) != shown(REAL_CONTEXT, 3)


def test_its_times_are_not_compared(emulated, real):
    document = diff(real, emulated)
    assert [step["times"] for step in document["ranks"][0]["steps"]] == [[]]
    assert diff(real, real)["ranks"][0]["steps"][0]["times"]
