"""What the adapter reads from requests and modules of kinds that the stand-in for TensorRT-LLM lacks."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from ledgerprobe_trtllm import facts
from ledgerprobe_trtllm.steps import Steps


@pytest.mark.parametrize(
    ("overlaps", "own", "tokens", "cached"),
    [
        (False, {}, [1], [19]),
        (True, {}, [1], [20]),
        (True, {"py_batch_idx": None}, [1], [19]),  # its prompt ran on another server
        (True, {"is_dummy": True}, [1], [19]),
        (False, {"py_draft_tokens": [0] * 3}, [4], [19]),
        (True, {"py_draft_tokens": [0] * 3}, [4], [23]),
        (True, {"py_beam_width": 2}, [1, 1], [20, 20]),
        (True, {"py_num_compressed_tokens": 8}, [1], [12]),
    ],
)
def test_a_decoding_request_of_20_tokens(overlaps, own, tokens, cached):
    probe, executor = Mock(), SimpleNamespace(model_engine=object(), is_warmup=False)
    request = SimpleNamespace(**{"is_dummy": False, "py_batch_idx": 0, "max_beam_num_tokens": 20, **own})
    real = SimpleNamespace(is_dummy=False, py_batch_idx=None, max_beam_num_tokens=5)
    scheduled = SimpleNamespace(context_requests=[], generation_requests=[request, real])
    Steps(probe, executor.model_engine, None, True).begin(executor, scheduled, overlaps or None)
    assert probe.begin_step.call_args.args[1:] == ([*tokens, 1], [*cached, 4])


@pytest.mark.parametrize("name", ["sparse_attention_config", "sparse_params"])
@pytest.mark.parametrize("sparse", [None, SimpleNamespace(algorithm="dsa")])
def test_attention_that_reads_only_part_of_each_context_is_warned_of(sparse, name):
    sizes = dict.fromkeys(("layer_idx", "num_heads", "num_kv_heads", "head_dim", "forward"), 1)
    module = SimpleNamespace(mqa=SimpleNamespace(**sizes, **{name: sparse}), parameters=lambda: iter([1]))
    warnings = facts.unattributed_features({}, SimpleNamespace(named_modules=lambda: [("self_attn", module)]))
    assert [warning.partition(":")[0] for warning in warnings] == ["sparse attention is not attributed"] * bool(sparse)


@pytest.mark.parametrize(("use_dp", "ep_size"), [(False, 1), (False, 4), (True, 1), (True, 4), (True, 32)])
def test_the_ranks_experts_together_do_the_work_of_every_token(use_dp, ep_size):
    ranks, width, top_k = max(ep_size, 4), 768, 8
    module = SimpleNamespace(
        _parameters={"w2_weight": None},
        routing_method=SimpleNamespace(experts_per_token=top_k),
        num_experts=128,
        hidden_size=2048,
        intermediate_size=width,
        tp_size=ranks // ep_size,
        ep_size=ep_size,
        parallel_size=ranks,
        use_dp=use_dp,
    )
    (layer,) = facts.expert_layers(SimpleNamespace(named_modules=lambda: [("experts", module)]))
    assert layer.per_token <= layer.experts
    assert layer.held_experts == 128 // ep_size
    tokens = ranks if use_dp else 1  # where each rank's step has one
    rows = layer.replicas * layer.per_token * layer.held_experts / layer.experts
    assert ranks * rows * layer.width == tokens * top_k * width
