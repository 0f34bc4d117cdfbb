"""Records each of the zoo's models with `ledgerprobe emulate --layers`, on stock vLLM."""

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.vllm.starts import offline
from tests.zoo.names import CHANGES

# These only shorten the start and the workload, or avoid a download.
ENGINE = ("--max-cudagraph-capture-size", 2, "--max-model-len", 128, "--moe-backend", "triton")


def record(model_type, directory):
    """Leaves `model`, with the whole config, and `run`."""
    config = AutoConfig.for_model(model_type, **CHANGES[model_type])
    config.architectures, config.dtype = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]], "bfloat16"
    config.save_pretrained(directory / "model")
    offline(directory, "ledgerprobe", "emulate", "model", "--gpu", "H100", "--layers", 2, "-o", "run", "--", *ENGINE)
    for log in directory.glob("device.*"):
        log.unlink()
    return directory
