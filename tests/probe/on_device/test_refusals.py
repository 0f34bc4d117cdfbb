"""Calls that the emulated GPU lacks."""

import json
import subprocess
import sys

from tests.support.helpers import report, select

# A refusal holds for the rest of its process, so this has its own.
SCRIPT = """
import ctypes, sys, torch
from ledgerprobe import Probe

model = torch.nn.Linear(4, 4, device="cuda")
with Probe(model, sys.argv[1]) as probe, probe.step([2]):
    model(torch.ones(2, 4, device="cuda"))
    print(ctypes.CDLL("libcuda.so.1").cuMemcpy3DAsync_v2(None, None))
"""


def test_a_refused_copy_makes_the_sums_partial(tmp_path):
    assert json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path])) != 0
    document = report(tmp_path)
    (check,) = select(document["checks"], holds=False)
    assert (check["name"], "refused cuMemcpy3DAsync_v2" in check["detail"]) == ("device", True)
    assert "copies" in document["totals"]["partial"]
