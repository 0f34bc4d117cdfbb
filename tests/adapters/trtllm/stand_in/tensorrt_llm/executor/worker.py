import os

from tensorrt_llm.bindings import executor as tllm


def mpi_comm():
    if os.environ.get("TLLM_WORKER_USE_SINGLE_PROCESS") == "1":
        return None
    from mpi4py import MPI

    return MPI.COMM_WORLD


class GenerationExecutorWorker:
    def __init__(self, engine, executor_config=None, hf_model_dir=None, llm_args=None):
        self.rank = mpi_comm().rank if mpi_comm() else 0
        if llm_args is None:
            self.engine = tllm.Executor(engine)
        else:
            from tensorrt_llm._torch.pyexecutor.py_executor_creator import create_py_executor

            self.engine = create_py_executor(llm_args=llm_args, checkpoint_dir=hf_model_dir)


def worker_main(args, requests):
    if mpi_comm():
        mpi_comm().barrier()  # so that each worker takes one task
    is_built = args.backend == "tensorrt"
    worker = GenerationExecutorWorker(args.model, hf_model_dir=args.model, llm_args=None if is_built else args)
    responses = worker.engine.await_responses(worker.engine.enqueue_requests(requests))
    worker.engine.shutdown()
    return {"tokens": responses, "pid": os.getpid()}
