"""Importing made-up Nsight Systems and Nsight Compute files."""

import random
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.support.helpers import ledgerprobe, report, select, total
from tests.support.made_up_traces import LAYERS, eager_trace, forward, head

SUMS = 'Time (%),Total Time (ns),Instances,Name\n60.5,1500,3,"void gemm<1, 2>()"\n39.5,1000,2,rms_norm_kernel\n'
CALLS = "Time (%),Total Time (ns),Num Calls,Name\n90.0,9000,7,cudaDeviceSynchronize\n10.0,1000,5,cudaLaunchKernel\n"
TRACE = "Start (ns),Duration (ns),CorrId,Device,Strm,Name\n"
NCU = {
    "long": '==PROF== Connected\n"ID","Kernel Name","Grid Size","Metric Name","Metric Unit","Metric Value"\n'
    '"0","void act_and_mul_kernel<x>()","(4, 1, 1)","dram__bytes_read.sum","Kbyte","1.28"\n'
    '"0","void act_and_mul_kernel<x>()","(4, 1, 1)","dram__bytes_write.sum","byte","1,000"\n',
    "under Blackwell's other names": "ID,Kernel Name,Grid Size,dram__bytes_op_read.sum,dram__bytes_op_write.sum\n"
    ",,,Kbyte,byte\n0,act_and_mul_kernel,4x1x1,1.28,1000\n",
    "wide": "ID,Kernel Name,Grid Size,dram__bytes.sum\n,,,Kbyte\n0,act_and_mul_kernel,4x1x1,2.28\n",
    "edited": "Kernel Name, ID, Grid Size, Dram Bytes.sum\n---, --, ---, ---\n, , , Kbyte\n"
    '"act_and_mul_kernel", 0.0, "(4, 1, 1)", 2.28\n, Total, , 2.28\n',
    "transposed with a last separator": "ID,0,\nFunction Name,act_and_mul_kernel,\ndram__bytes.sum [byte],2280,\n"
    "Grid Size,4x1x1,\n",
    "transposed": '\ufeffID,0\nFunction Name,act_and_mul_kernel\nGrid Size,"4, 1, 1"\ndram__bytes.sum [Kbyte],2.28\n',
}


def export(path, graph_kernels=True):
    """Two processes that use the same correlation ids, each with one marked step that replays one graph."""
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(
            "CREATE TABLE StringIds (id, value); CREATE TABLE NVTX_EVENTS (start, end, text, textId, globalTid);"
            "CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);"
            "CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, globalPid, correlationId, demangledName,"
            " gridX, gridY, gridZ, blockX, blockY, blockZ)"
        )
        strings = ["cudaGraphLaunch_v10000", "cudaLaunchKernel_v7000", "execute_context_0(0)_generation_2(2)"]
        kernels = [(name, 1) for name, _, _ in forward(2) if graph_kernels] + [(head(2)[0][0], 2)]
        database.executemany("INSERT INTO StringIds VALUES (?, ?)", enumerate(strings + [name for name, _ in kernels]))
        for device in (0, 1):
            process = (device + 7) << 24
            database.execute("INSERT INTO NVTX_EVENTS VALUES (0, 50, NULL, 2, ?)", [process + 1])
            calls = [(10 * n, 10 * n + 1, process + 1, n, n - 1) for n in (1, 2)]
            database.executemany("INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (?, ?, ?, ?, ?)", calls)
            rows = [(100 + n, 101 + n, device, process, call, 3 + n) for n, (_, call) in enumerate(kernels)]
            database.executemany("INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (?,?,?,?,?,?,1,1,1,32,1,1)", rows)
    return path


def stand_in_program(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{sys.executable}\nimport shutil, sys\n{code}")
    path.chmod(0o700)
    return path


def stand_in_for_nsys(path, exported):
    return stand_in_program(path, f"shutil.copy({str(exported)!r}, sys.argv[sys.argv.index('--output') + 1])")


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The only directory in which NVIDIA's programs are looked for."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr("ledgerprobe.sources.trace.nsight.programs.INSTALLED", [f"{tmp_path}/opt/*"])
    return tmp_path / "bin"


def imported(tmp_path, files):
    """The notes of an import of a directory, and its report."""
    for name, content in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(content)
    return ledgerprobe("import", tmp_path / "in", "-o", tmp_path / "run").stderr, report(tmp_path / "run")


def kernels_by_rank(document):
    return {rank["rank"]: total(select(document["rows"], rank=rank["rank"]), "kernels") for rank in document["ranks"]}


def test_a_sqlite_export_has_a_rank_for_each_process(tmp_path):
    document = report(export(tmp_path / "export"))
    assert [(rank["rank"], rank["layers"]) for rank in document["ranks"]] == [(0, LAYERS), (1, LAYERS)]
    assert [document["totals"][column] for column in ("kernels", "graph_kernels", "host_launches")] == [84, 82, 4]
    assert {phase["phase"] for phase in document["phases"]} == {"decode"}


def test_missing_graph_kernels_are_named(tmp_path):
    assert "--cuda-graph-trace=node" in report(export(tmp_path / "export", graph_kernels=False))["warnings"][0]


def test_an_impossible_row_of_an_export_is_skipped(tmp_path):
    with closing(sqlite3.connect(export(tmp_path / "export"))) as database, database:
        database.execute("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET end = NULL WHERE rowid = 3")
    document = report(tmp_path / "export")
    assert document["totals"]["kernels"] == 83
    assert "1 broken or impossible event" in document["warnings"][0]
    assert [bound["basis"] for bound in document["bounds"]] == [None, "measured"]


@pytest.mark.parametrize("home", ["bin", "compute/host/target-linux-x64", "opt/2026.1/host/target-linux-x64"])
def test_a_report_is_exported_by_nsys_or_the_command_is_given(tmp_path, programs, home):
    (tmp_path / "a.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report\0")
    assert "nsys export --type sqlite" in ledgerprobe("report", tmp_path / "a.nsys-rep", status=2).stderr

    stand_in_for_nsys(tmp_path / home / "nsys", export(tmp_path / "made"))
    programs.mkdir(exist_ok=True)
    (programs / "ncu").symlink_to(stand_in_program(tmp_path / "compute/ncu", ""))
    assert report(tmp_path / "a.nsys-rep")["totals"]["kernels"] == 84


def test_counters_are_exported_by_ncu_or_the_command_is_given(tmp_path, programs):
    (path := tmp_path / "a.ncu-rep").write_bytes(b"NVR\0\2")
    assert "ncu --import" in ledgerprobe("report", path, status=2).stderr
    stand_in_program(programs / "ncu", "print('==ERROR== It is too new.'); sys.exit(1)")
    assert "too new" in ledgerprobe("report", path, status=2).stderr
    stand_in_program(programs / "ncu", f"print({NCU['wide']!r})")
    document = report(path)
    assert (document["totals"]["dram_bytes"], document["ranks"][0]["source"]) == (2280, "a.ncu-rep")


@pytest.mark.parametrize(
    "name", ["cuda_gpu_kern_sum_rank{}.csv", "run{}_cuda_gpu_kern_sum.csv", "cuda_gpu_kern_sum_gpu{}.csv"]
)
def test_each_file_is_a_rank_in_the_order_of_its_number(tmp_path, name):
    files = {name.format(n): SUMS.replace(",3,", f",{n + 1},") for n in range(12)}
    files[name.format(10).replace("gpu_kern", "api")] = CALLS
    _, document = imported(tmp_path, files)
    assert kernels_by_rank(document) == {n: n + 3 for n in range(12)}
    assert {row["rank"] for row in document["rows"] if row["host_launches"]} == {10}


def test_devices_are_ranks_in_the_order_of_their_numbers(tmp_path):
    rows = (f"{5 + k},1,,NVIDIA A100 ({n}),7,gemm\n" for n in reversed(range(12)) for k in range(n + 1))
    _, document = imported(tmp_path, {"trace.csv": TRACE + "".join(rows) + "5,1,,NVIDIA A100 (12),7,[CUDA memset]\n"})
    assert kernels_by_rank(document) == {n: n + 1 for n in range(12)}
    assert "1 copies and memsets are left out" in document["warnings"][0]


@pytest.mark.parametrize("between", ["", "\nProcessing [r.sqlite] with [a_report.py]...\n"])
@pytest.mark.parametrize("order", [1, -1])
def test_reports_in_one_file_are_told_apart(tmp_path, between, order):
    others = {
        "osrt_sum": "Time (%),Total Time (ns),Num Calls,Name\n100.0,500,40,poll\n",
        "memory": "Time (%),Total Time (ns),Count,Operation\n100.0,500,40,[CUDA memset]\n",
        "unknown": "Time (%),Total Time (ns),Instances,Category,Operation\n100.0,500,40,CUDA_API,cudaFree\n",
        "host trace": "Start (ns),Duration (ns),Name,Result,CorrID,Pid,Tid\n5,500,cudaFree,0,1,1,1\n",
    }
    notes, document = imported(tmp_path, {"all.csv": between.join([SUMS, CALLS, *others.values()][::order])})
    assert [document["totals"][column] for column in ("kernels", "device_ns", "host_launches")] == [5, 2500, 5]
    assert all(f"its {kind} report" in notes for kind in ("osrt_sum", "memory", "host trace"))


def test_files_that_were_joined_lose_nothing(tmp_path):
    _, document = imported(tmp_path, {"both.csv": SUMS + SUMS.replace(",3,", ",30,")})
    assert kernels_by_rank(document) == {0: 5, 1: 32}
    (tmp_path / "ncu").write_text(NCU["long"] * 2)
    assert report(tmp_path / "ncu")["totals"]["dram_bytes"] == 2 * 2280


def test_every_file_that_is_not_used_is_named(tmp_path):
    (tmp_path / "in").mkdir()
    export(tmp_path / "in/a.sqlite")
    unused = {"a.nsys-rep": "\0", "a_cuda_gpu_kern_sum.csv": SUMS, "b_cuda_gpu_kern_sum.csv": SUMS, "inner/c.csv": SUMS}
    notes, document = imported(tmp_path, {**unused, "b_cuda_gpu_trace.csv": f"{TRACE}5,1,1,L20 (0),7,gemm\n"})
    assert kernels_by_rank(document) == {0: 42, 1: 42, 2: 1}
    assert all(f"{name.partition('/')[0]}: " in notes for name in unused)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("30,,3,L20 (0),7,gemm_c", "line 3 has a blank Duration (ns) (gemm_c)"),
        ("30,-5,3,L20 (0),7,gemm_c", "line 3 has '-5' for its Duration (ns)"),
        ("3O,5,3,L20 (0),7,gemm_c", "line 3 has '3O' for its Start (ns)"),
        ("30,5,3", "line 3 has too few cells"),
        ("30,5,3,L20 (0),7,", "line 3 has no name"),
        ('30,5,3,L20 (0),7,"gemm<1,', "line 3 has a quote that is not closed"),
    ],
)
def test_a_row_that_cannot_be_used_is_named(tmp_path, row, cause):
    _, document = imported(tmp_path, {"t.csv": f'{TRACE}-50,5,1,L20 (0),7,gemm_a\n{row}\n50,5,4,L20 (0),7,"gemm_d"\n'})
    assert (document["totals"]["kernels"], document["totals"]["device_ns"]) == (2, 10)
    assert cause in document["warnings"][0]


def test_a_summarys_odd_rows_are_named_and_its_total_is_not_a_kernel(tmp_path):
    _, document = imported(
        tmp_path, {"s.csv": f"{SUMS}1.0,5,,gemm_a\n1.0,,4,gemm_b\nTotal,2505,9,\n100,2505,9,Total\n"}
    )
    assert (document["totals"]["kernels"], document["totals"]["device_ns"]) == (9, 2500)
    assert "line 4 has a blank Instances" in document["warnings"][0]
    assert "no usable time, the first on line 5" in document["warnings"][-1]


def timeline_rows(steps, correlation):
    names = [name for name, _, _ in forward(2) + head(2)] * steps
    return [f'{10 * n + 1},7,{correlation(n)},L20 (0),7,"{name}"\n' for n, name in enumerate(names)]


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_long_timeline_reads_alike_a_window_at_a_time(tmp_path, monkeypatch, shuffled):
    rows = timeline_rows(30, lambda n: n // 43)
    (tmp_path / "t.csv").write_text(TRACE + "".join(rows))
    expected = report(tmp_path / "t.csv")
    assert (expected["phases"][0]["steps"], expected["totals"]["graph_kernels"]) == (30, len(rows))
    monkeypatch.setattr("ledgerprobe.sources.trace.timeline.steps._WINDOW_EVENTS", 100)
    monkeypatch.setattr("ledgerprobe.sources.trace.timeline.event_spool._BLOCK_EVENTS", 64)
    (tmp_path / "t.csv").write_text(TRACE + "".join(random.Random(0).sample(rows, len(rows)) if shuffled else rows))
    assert report(tmp_path / "t.csv") == expected


def test_a_timeline_that_lacks_its_replays_has_no_measured_bound(tmp_path):
    trace = TRACE + "".join(timeline_rows(2, lambda n: n))
    _, document = imported(tmp_path, {"a.csv": f"{trace}{CALLS}1.0,10,8,cudaGraphLaunch\n"})
    assert (document["bounds"][0]["basis"], document["phases"][0]["idle_ns"]) == (None, None)


@pytest.mark.parametrize(
    "content",
    [
        SUMS.encode(),
        f"Processing [report.sqlite]...\n\n{SUMS}".replace("\n", "\r\n").encode("utf-8-sig"),
        SUMS.encode("utf-16"),
        SUMS.replace("<1, 2>", "<1,\n2>").encode(),
        b"Time (%);Total Time (us);Instances;Name\n60,5;1,500;3;void gemm<1, 2>()\n39,5;1;2;rms_norm_kernel",
        b"Total Time (ns);Instances;Name\n1.500;3;gemm\n1.000,0;2;rms_norm_kernel\n",
        "Total Time\tInstances\tName\n1.5 μs\t3\tgemm\n0.001 ms\t2\trms_norm_kernel\n".encode(),
        'Total Time,Instances,Name\n"1,5 µs",3,gemm\n1 µs,2,rms_norm_kernel\n'.encode("latin-1"),
        b'Total Time (ns),Instances,Name\n"1,500",3,gemm\n"1,000",2,rms_norm_kernel\n',
        "TotalTime\uff08ns\uff09, Instances, Name\n1\xa0500, 3, gemm\n1000, 2, rms_norm_kernel\n".encode(),
    ],
    ids=[
        "plain",
        "preamble",
        "UTF-16",
        "two lines",
        "commas",
        "dots in thousands",
        "units",
        "Latin-1",
        "thousands",
        "retyped",
    ],
)
def test_a_kernel_summary_in_any_spelling(tmp_path, content):
    (tmp_path / "sums").write_bytes(content)
    document = report(tmp_path / "sums")
    assert [(row["terms"], row["kernels"], row["device_ns"]) for row in document["rows"]] == [
        (["norm"], 2, 1000),
        (["gemm"], 3, 1500),
    ]
    assert (document["totals"]["host_launches"], document["phases"][0]["steps"]) == (None, None)


def test_a_cut_off_summary_gives_its_whole_rows(tmp_path):
    (tmp_path / "sums").write_text(SUMS + "1.0,25")
    document = report(tmp_path / "sums")
    assert document["totals"]["kernels"] == 5
    assert "cut off" in document["warnings"][0]


def test_a_report_that_lacks_its_names_says_so(tmp_path):
    (tmp_path / "lacking").write_text("Total Time (ns),Instances\n5,2\n")
    (tmp_path / "empty").write_text("Total Time (ns),Instances,Name\n5,2,\n")
    assert "lacks the column 'name'" in ledgerprobe("report", tmp_path / "lacking", status=2).stderr
    assert "column of names is empty" in ledgerprobe("report", tmp_path / "empty", status=2).stderr


def test_a_report_of_api_calls_alone_gets_one_line(tmp_path):
    (tmp_path / "calls").write_text("Total Time (ns),Num Calls,Name\n5,2,cudaLaunchKernel\n")
    assert "holds no kernels" in ledgerprobe("report", tmp_path / "calls", status=2).stderr


@pytest.mark.parametrize("layout", NCU)
def test_dram_bytes_alone_and_joined_to_a_run(tmp_path, layout):
    (tmp_path / "ncu").write_text(NCU[layout])
    assert report(tmp_path / "ncu")["totals"]["dram_bytes"] == 2280

    ledgerprobe("import", eager_trace().write(tmp_path / "trace"), "-o", tmp_path / "run")
    ledgerprobe("import", tmp_path / "run", tmp_path / "ncu", "-o", tmp_path / "joined")
    rows = report(tmp_path / "joined", "--by", "kernel")["rows"]
    assert [(row["terms"], row["dram_bytes"]) for row in rows if row["dram_bytes"]] == [(["activation"], LAYERS * 2280)]
    ratio = LAYERS * 2280 / select(rows, "activation")[0]["activation_bytes"]
    assert f" {ratio:.2f} " in ledgerprobe("report", tmp_path / "joined", "--by", "kernel").stdout
    assert report(tmp_path / "run")["totals"]["dram_bytes"] is None


def test_counters_of_another_grid_are_not_joined(tmp_path):
    (tmp_path / "ncu").write_text(NCU["wide"].replace("4x1x1", "8x1x1"))
    paths = eager_trace().write(tmp_path / "trace"), tmp_path / "ncu"
    assert "none of its kernels" in ledgerprobe("import", *paths, "-o", tmp_path / "run", status=2).stderr
