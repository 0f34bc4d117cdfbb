"""The example plugin's operators are right: vLLM gives the log-probabilities that Transformers does."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

pytestmark = pytest.mark.engine
NAMES = ["llama", "qwen3", "gpt2", "gemma2", "moe"]


@pytest.fixture(scope="module")
def references(models, cpu_forks, tmp_path_factory):
    directory, built = tmp_path_factory.mktemp("references"), {}
    torch.manual_seed(0)
    for name in NAMES:
        config = AutoConfig.from_pretrained(models[name], initializer_range=0.1)
        built[name] = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
        built[name].save_pretrained(directory / name)
    shared = {"load_format": "auto", "dtype": "float32", "enforce_eager": True, "workload": "scored"}
    small_pieces = {"block_size": 32, "max_num_batched_tokens": 24}
    engines = [{"model": directory / name, **shared, **small_pieces} for name in NAMES]
    results = cpu_forks.run(directory, engines, probed=False).results
    return {name: (built[name], result["output"]) for name, result in zip(NAMES, results, strict=True)}


@pytest.mark.parametrize("name", NAMES)
def test_log_probabilities_equal_transformers(references, name):
    model, requests = references[name]
    assert len(requests) == 3
    for tokens, logprobs in requests:
        with torch.no_grad():
            expected = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        assert logprobs == pytest.approx(expected[range(len(tokens) - 1), tokens[1:]].tolist(), abs=1e-3)


@pytest.fixture(scope="module")
def operators():
    from vllm_cpu_platform import layers, sampling  # noqa: F401

    return torch.ops._C


def test_sampling_follows_the_distribution(operators):
    probabilities, draws = torch.tensor([0.6, 0.3, 0.1]), 3000
    sampled = operators.gumbel_sample_cpu(
        probabilities.log().repeat(draws, 1),
        *(torch.zeros(draws, dtype=torch.int64), torch.ones(1), torch.tensor([11]), torch.arange(draws)),
        *(False, False, False),
    )
    assert (sampled.bincount() / draws).tolist() == pytest.approx(probabilities.tolist(), abs=0.03)


def test_the_four_bit_product_equals_a_plain_one(operators):
    levels, scales, x = torch.randint(16, (64, 32)), torch.rand(2, 32), torch.randn(3, 64)
    words = (levels.view(64, 4, 8) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)
    out = torch.empty(3, 32)
    operators.cpu_gemm_wna16(x, words.view(64, 2, 2).transpose(0, 1).reshape(2, -1), out, scales, None, None, 8, "vec")
    torch.testing.assert_close(out, x @ ((levels - 8) * scales.repeat_interleave(32, 0)))


def test_an_option_that_it_lacks_raises(operators):
    with pytest.raises(NotImplementedError, match="inversion"):
        operators.rotary_embedding(torch.arange(1), torch.ones(1, 8), None, 8, torch.ones(4, 8), True, 0, True)
