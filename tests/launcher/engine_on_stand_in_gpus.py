"""A plain PyTorch engine with a rank on each named GPU: SECONDS NAME..."""

import os
import sys
import time
from unittest.mock import patch

import torch

from ledgerprobe import Probe
from tests.support.plain_model import Decoder

seconds, *gpus = sys.argv[1:]
model, probes = Decoder(), []
for rank, gpu in enumerate(gpus):
    with patch("ledgerprobe.probe.api.device_uuid", return_value=f"GPU-{gpu}"):
        probes.append(Probe(model, os.environ["LEDGERPROBE_RUN"], rank=rank, world_size=len(gpus)))
time.sleep(2)  # An engine's start-up gives the launcher time to find its GPU.
ends = time.monotonic() + float(seconds)
while time.monotonic() < ends:
    for probe in probes:
        with torch.inference_mode(), probe.step([1], [10]):
            model(torch.arange(1))
    time.sleep(0.2)
print(time.monotonic())
