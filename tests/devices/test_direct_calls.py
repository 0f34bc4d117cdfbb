"""Launches that go past the dispatcher."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from helpers import BIN, ROOT, clean_environment, report
from ledgerprobe import Probe
from ledgerprobe.analysis.report import build_report
from ledgerprobe.store.reader import read_run


def launches_in(run):
    return [(entry.name, entry.figures.bytes) for entry in build_report(read_run([run])).entries]


def test_triton_kernels_count_once_with_what_they_read_and_write(tmp_path):
    script, environment = Path(__file__).with_name("stand_in_triton_launch.py"), {"PYTHONPATH": ROOT / ".tools/triton"}
    subprocess.run([BIN / "python", script, tmp_path], env=clean_environment(environment), check=True)
    (compiled, moved), bare, tuned = launches_in(tmp_path)
    assert compiled.startswith("triton_per_fused")
    assert moved == 2 * 128 + 128 + 32 + 16  # x in place, four rows of the table, their indices, the sums
    assert bare == tuned == ("scale_kernel", 128 + 128 + 2 * 4)
    rows = {row["name"]: row for row in report(tmp_path, "--by", "kernel")["rows"]}
    assert [rows[name]["basis"]["activation_bytes"] for name in (compiled, "scale_kernel")] == ["operands", "estimated"]


def test_a_library_call_is_one_launch_without_its_workspace(tmp_path, monkeypatch):
    def attend(query, workspace_buffer, out=None):
        return torch.add(query, query.sin(), out=out)

    stand_in = SimpleNamespace(trtllm_batch_decode_with_kv_cache=attend)
    monkeypatch.setitem(sys.modules, "flashinfer.decode", stand_in)
    query, workspace, out = torch.ones(8), torch.ones(10_000), torch.ones(8)
    with Probe(torch.nn.Identity(), tmp_path) as probe, probe.step([1]):
        stand_in.trtllm_batch_decode_with_kv_cache(query, workspace, out=out)
    assert launches_in(tmp_path) == [("flashinfer::trtllm_decode_attention", 64)]
    assert stand_in.trtllm_batch_decode_with_kv_cache is attend
