"""Importing made-up Nsight Systems and Nsight Compute files."""

import sqlite3
import sys
from contextlib import closing

import pytest

from helpers import ledgerprobe, report, select
from made_up_traces import LAYERS, eager_trace, forward, head

SUMS = 'Time (%),Total Time (ns),Instances,Name\n60.5,1500,3,"void gemm<1, 2>()"\n39.5,1000,2,rms_norm_kernel\n'
NCU = {
    "long": '==PROF== Connected\n"ID","Kernel Name","Grid Size","Metric Name","Metric Unit","Metric Value"\n'
    '"0","void act_and_mul_kernel<x>()","(4, 1, 1)","dram__bytes_read.sum","Kbyte","1.28"\n'
    '"0","void act_and_mul_kernel<x>()","(4, 1, 1)","dram__bytes_write.sum","byte","1,000"\n',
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


def test_a_sqlite_export_has_a_rank_for_each_process(tmp_path):
    document = report(export(tmp_path / "export"))
    assert [(rank["rank"], rank["layers"]) for rank in document["ranks"]] == [(0, LAYERS), (1, LAYERS)]
    assert [document["totals"][column] for column in ("kernels", "graph_kernels", "host_launches")] == [84, 82, 4]
    assert {phase["phase"] for phase in document["phases"]} == {"decode"}


def test_missing_graph_kernels_are_named(tmp_path):
    assert "--cuda-graph-trace=node" in report(export(tmp_path / "export", graph_kernels=False))["warnings"][0]


def test_a_report_is_exported_by_nsys_or_the_command_is_given(tmp_path, monkeypatch):
    (tmp_path / "a.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report\0")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "nsys export --type sqlite" in ledgerprobe("report", tmp_path / "a.nsys-rep", status=2).stderr

    stand_in_for_nsys = tmp_path / "nsys"
    copy = f"shutil.copy({str(export(tmp_path / 'made'))!r}, sys.argv[sys.argv.index('--output') + 1])"
    stand_in_for_nsys.write_text(f"#!{sys.executable}\nimport shutil, sys\n{copy}")
    stand_in_for_nsys.chmod(0o700)
    assert report(tmp_path / "a.nsys-rep")["totals"]["kernels"] == 84


@pytest.mark.parametrize(
    "content",
    [
        SUMS.encode(),
        f"Processing [report.sqlite]...\n\n{SUMS}".replace("\n", "\r\n").encode("utf-8-sig"),
        SUMS.encode("utf-16"),
        b"Time (%);Total Time (us);Instances;Name\n60,5;1,500;3;void gemm<1, 2>()\n39,5;1;2;rms_norm_kernel",
        b"Total Time (ns);Instances;Name\n1.500;3;gemm\n1.000,0;2;rms_norm_kernel\n",
        "Total Time\tInstances\tName\n1.5 μs\t3\tgemm\n0.001 ms\t2\trms_norm_kernel\n".encode(),
        'Total Time,Instances,Name\n"1,5 µs",3,gemm\n1 µs,2,rms_norm_kernel\n'.encode("latin-1"),
        b'Total Time (ns),Instances,Name\n"1,500",3,gemm\n"1,000",2,rms_norm_kernel\n',
        "TotalTime\uff08ns\uff09, Instances, Name\n1\xa0500, 3, gemm\n1000, 2, rms_norm_kernel\n".encode(),
    ],
    ids=["plain", "preamble", "UTF-16", "commas", "dots in thousands", "units", "Latin-1", "thousands", "retyped"],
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
