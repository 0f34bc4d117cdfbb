"""A plain PyTorch model that serves 20 steps for each line of input, answers with a sum, and exits with 7.

A line "fork" also forks a child that serves, and exits as a Python program does.
"""

import os
import sys

import torch

from ledgerprobe import Probe
from ledgerprobe.store import writer

writer._GAUGE_SECONDS = 0
torch.set_num_threads(1)
model, x = torch.nn.Linear(4, 4), torch.ones(4)
torch.nn.init.ones_(model.weight), torch.nn.init.zeros_(model.bias)
probe = Probe.from_environment(model)


def serve():
    outputs = []
    for cached in range(1, 21):
        with probe.step([1], [cached]), torch.inference_mode():
            outputs.append(model(x))
    return int(sum(outputs).sum())


try:
    while line := sys.stdin.readline():
        answer = serve()
        if line == "fork\n":
            if os.fork() == 0:
                serve()
                sys.exit()
            os.wait()
        probe._writer.flush()
        print(answer, flush=True)
except KeyboardInterrupt:
    print("interrupted", flush=True)
sys.exit(7)
