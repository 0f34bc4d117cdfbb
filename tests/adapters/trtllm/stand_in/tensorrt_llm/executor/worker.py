import os

from tensorrt_llm.bindings.executor import Executor


class GenerationExecutorWorker:
    def __init__(self, engine, llm_args=None, rank=0):
        self.rank, self.engine = rank, Executor()
        if llm_args is not None:
            import torch

            from tensorrt_llm._torch.pyexecutor.py_executor_creator import create_py_executor

            torch.cuda.set_device(rank)
            self.engine = create_py_executor(llm_args, rank)


def worker_main(args, requests):
    rank = 0
    if os.environ.get("TLLM_WORKER_USE_SINGLE_PROCESS") != "1":
        from mpi4py import MPI

        MPI.COMM_WORLD.barrier()  # so that each worker takes one task
        rank = MPI.COMM_WORLD.rank
    from tensorrt_llm.bindings.kernels import mark

    worker = GenerationExecutorWorker(args.model, None if args.backend == "tensorrt" else args, rank)
    mark("serving", rank)
    worker.engine.generate(requests)
    mark("served")
    worker.engine.shutdown()
    return os.getpid()
