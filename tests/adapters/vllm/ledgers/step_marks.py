"""A vLLM worker extension that marks each step in the emulated GPU's log. It knows nothing of the probe."""

import os

from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

_finish_requests, _execute_dummy_batch = GPUModelRunner.finish_requests, Worker.execute_dummy_batch


def _mark(*fields):
    if fields[0] == "serving" and "DEVICE_TIMES_WHILE_SERVING" in os.environ:
        os.environ["LEDGERPROBE_DEVICE_TIMES"] = os.environ["DEVICE_TIMES_WHILE_SERVING"]
    with open(f"{os.environ['LEDGERPROBE_DEVICE_LOG']}.{os.getpid()}", "a") as log:
        print(*fields, sep="\t", file=log)


def _mark_step(runner, scheduled):
    drafts = sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
    if tokens := scheduled.total_num_scheduled_tokens:
        _mark("step", "decode" if tokens - drafts == len(scheduled.num_scheduled_tokens) else "prompt")
    return _finish_requests(runner, scheduled)


def _mark_idle_step(worker, *args, **kwargs):
    _mark("step", "idle")
    return _execute_dummy_batch(worker, *args, **kwargs)


GPUModelRunner.finish_requests = _mark_step
Worker.execute_dummy_batch = _mark_idle_step


class StepMarks:
    def mark(self, text):
        parallel = self.parallel_config
        _mark(text, parallel.data_parallel_index * parallel.world_size + self.rank % parallel.world_size)
