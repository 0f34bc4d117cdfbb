"""Has SGLang's scheduler mark the start of each step in the emulated GPU's log. It knows nothing of the probe."""

import os

from sglang.srt.managers.io_struct import RpcReqOutput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_parallel
from torch import distributed

_run_batch, _handle_rpc_request = Scheduler.run_batch, Scheduler.handle_rpc_request


def _mark(*fields):
    if fields[0] == "serving" and "DEVICE_TIMES_WHILE_SERVING" in os.environ:
        os.environ["LEDGERPROBE_DEVICE_TIMES"] = os.environ["DEVICE_TIMES_WHILE_SERVING"]
    with open(f"{os.environ['LEDGERPROBE_DEVICE_LOG']}.{os.getpid()}", "a") as log:
        print(*fields, sep="\t", file=log)


def run_batch(scheduler, batch, *arguments, **options):
    _mark("step", "decode" if batch.forward_mode.is_decode() else "prompt")
    return _run_batch(scheduler, batch, *arguments, **options)


def handle_rpc_request(scheduler, request):
    """SGLang 1.0 calls only the methods on its own list, so the marks are answered here."""
    if request.method != "mark":
        return _handle_rpc_request(scheduler, request)
    _mark(request.parameters["text"], get_parallel().pp_rank * get_parallel().tp_size + get_parallel().tp_rank)
    distributed.barrier(get_parallel().tp_group.cpu_group)  # the first rank answers for all
    return RpcReqOutput(success=True, message="")


Scheduler.run_batch, Scheduler.handle_rpc_request = run_batch, handle_rpc_request
