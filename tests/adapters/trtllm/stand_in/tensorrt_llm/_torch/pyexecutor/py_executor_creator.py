import gc
import weakref
from types import SimpleNamespace

from tensorrt_llm import OLD
from tensorrt_llm._torch.pyexecutor.encoder_executor import EncoderExecutor
from tensorrt_llm._torch.pyexecutor.model_engine import PyTorchModelEngine
from tensorrt_llm._torch.pyexecutor.py_executor import ModelDrafter, PyExecutor
from tensorrt_llm._torch.pyexecutor.resource_manager import KVCacheManager, KVCacheManagerV2
from tensorrt_llm._torch.pyexecutor.scheduled_encoder_executor import ScheduledEncoderExecutor


def create_py_executor(llm_args, rank):
    shards, stages, speculation = (
        llm_args.tensor_parallel_size,
        llm_args.pipeline_parallel_size,
        llm_args.speculative_config,
    )
    mapping = SimpleNamespace(
        rank=rank, tp_size=shards, pp_size=stages, world_size=shards * stages, pp_rank=rank // shards
    )
    drafts, drafter = getattr(speculation, "max_draft_len", 0), None
    engine = PyTorchModelEngine(llm_args.model, mapping, llm_args, drafts)
    if llm_args.encode_only:
        return EncoderExecutor(engine, mapping)
    if engine.model.config.model_type == "bert":
        runner = SimpleNamespace(_model=engine.model, forward=engine.encode)
        return ScheduledEncoderExecutor(runner, llm_args=llm_args, mapping=mapping, dist=mapping)
    if hasattr(speculation, "speculative_model"):
        drafter = ModelDrafter(PyTorchModelEngine(speculation.speculative_model, mapping, llm_args), drafts)

    def executor_with(blocks):
        manager = (KVCacheManager if OLD else KVCacheManagerV2)(engine.model.config, llm_args, blocks)
        resources = SimpleNamespace(resource_managers={"kv_cache_manager": manager})
        return PyExecutor(resources, None, model_engine=engine, sampler=None, dist=mapping, drafter=drafter)

    # A first executor, with a small cache, serves made-up requests to measure how much memory is left.
    trial = executor_with(blocks=2)
    trial.is_warmup = True
    trial.generate([{"prompt": 17, "new_tokens": 3}])
    trial.is_warmup = False
    trial.shutdown()
    first_cache = weakref.ref(trial.resource_manager.resource_managers["kv_cache_manager"])
    del trial
    executor = executor_with(blocks=100)
    gc.collect()
    assert first_cache() is None, "something keeps the first executor's cache alive"
    return executor
