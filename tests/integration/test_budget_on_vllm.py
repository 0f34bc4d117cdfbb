"""The reference ledger, verdicts and budgets, against real vLLM."""

import pytest

import tiny_models as tiny
from engine_runs import EAGER, SMOL
from helpers import checked_json, ledgerprobe, report, select, total

# Compiled comes last: after it, vLLM compiles parts of later engines in the same process.
SMALL = [*((name, EAGER) for name in ("gpt2", "gemma2", "moe", "grouped_moe", "gptq")), ("qwen3", {})]
WIDE = [("moe", EAGER), ("gemma2", EAGER), ("qwen3", {})]


def budget(*arguments):
    return checked_json(ledgerprobe("budget", *arguments, "--format", "json").stdout, "budget")


@pytest.fixture(scope="module")
def small(models, forks, tmp_path_factory):
    """One request: a prefill of 20 tokens, then 8 decode steps."""
    return forks.run(tmp_path_factory.mktemp("small"), [{"model": models[name], **mode} for name, mode in SMALL]).run


@pytest.fixture(scope="module")
def wide(models, forks, tmp_path_factory):
    """Six requests of 200 tokens, with every step observed."""
    engines = [
        {"model": models[name], "workload": "wide", "enable_prefix_caching": False, **mode} for name, mode in WIDE
    ]
    return forks.run(tmp_path_factory.mktemp("wide"), engines, env={"LEDGERPROBE_OBSERVE": "every-step"}).run


@pytest.fixture(scope="module")
def llama_layers(forks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama-layers")
    model = tiny.write_model("model", directory, tiny.LLAMA_3_8B_LAYERS)
    # The warm-up's largest step would take minutes at this width.
    limits = {"max_model_len": 32, "max_num_batched_tokens": 32, "max_num_seqs": 2}
    return model, forks.run(directory, [{"model": model, **limits, **mode} for mode in (EAGER, {})]).run


@pytest.mark.parametrize(("life", "fusion", "moved"), [(1, "none", 143_360), (2, "typical", 86_016)])
def test_llama_3_8bs_mlp_is_as_the_reference_says(llama_layers, life, fusion, moved):
    model, run = llama_layers
    live = report(run, "--life", life, "--phase", "decode", "--per", "step")["rows"]
    reference = budget(model, "--batch", 1, "--context", 24, "--fusion", fusion)["rows"]
    for rows in (live, reference):
        for layer in (0, 1):
            assert total(select(rows, "mlp_proj", layer=layer), "weight_bytes") == 352_321_536
            assert total(select(rows, "activation", layer=layer), "activation_bytes") == moved


def test_the_unfused_reference_is_eager_vllm(llama_layers):
    model, run = llama_layers
    live = report(run, "--life", 1, "--phase", "decode", "--per", "step")["rows"]
    reference = budget(model, "--batch", 1, "--context", 24, "--fusion", "none")["rows"]
    for term in ("norm", "residual", "attn_proj", "mlp_proj", "activation"):
        for column in ("kernels", "weight_bytes", "activation_bytes"):
            assert total(select(live, term), column) == total(select(reference, term), column)
    assert total(select(live, "rope", layer=1), "kernels") == total(select(reference, "rope", layer=1), "kernels")


def test_verdicts_follow_the_launches(llama_layers):
    documents = [report(llama_layers[1], "--life", life) for life in (1, 2)]
    eager, compiled = ({v["term"]: v for v in document["verdicts"]} for document in documents)
    terms = ("norm", "residual", "activation", "rope")
    assert [eager[term]["verdict"] for term in terms] == ["unfused", "single_kernel", "unfused", "unfused"]
    assert [compiled[term]["verdict"] for term in terms] == ["fused_with"] * 2 + ["single_kernel"] * 2
    assert eager["activation"]["bytes_above_floor"] == 2 * (143_360 - 86_016)
    (swiglu,), none = (select(document["findings"], "activation") for document in documents)
    assert (swiglu["saves_at_most"]["activation_bytes"], none) == (2 * (143_360 - 86_016), [])
    assert "--enforce-eager" in swiglu["setting"]


@pytest.mark.parametrize("life", [life for life, (name, _) in enumerate(SMALL, 1) if "moe" not in name])
def test_flops_are_the_references(models, small, life):
    model = models[SMALL[life - 1][0]]
    live = {
        phase: report(small, "--life", life, "--phase", phase)["totals"]["flops"] for phase in ("prefill", "decode")
    }
    assert live["prefill"] == budget(model, "--batch", 1, "--context", 20, "--phase", "prefill")["totals"]["flops"]
    steps = (budget(model, "--batch", 1, "--context", context) for context in range(21, 29))
    assert live["decode"] == sum(step["totals"]["flops"] for step in steps)


@pytest.mark.parametrize(("phase", "context"), [("decode", 202), ("prefill", 200)])
@pytest.mark.parametrize("life", range(1, len(WIDE) + 1), ids=[name for name, _ in WIDE])
def test_a_budget_predicts_a_real_run_at_another_size(small, wide, life, phase, context):
    same_engine = SMALL.index(WIDE[life - 1]) + 1
    predicted = budget(small, "--life", same_engine, "--phase", phase, "--batch", 6, "--context", context)
    real = report(wide, "--life", life, "--phase", phase, "--per", "step")
    (steps,) = real["phases"]
    assert (steps["requests"], steps["observed_steps"]) == (6 * steps["steps"], steps["steps"])
    for column in ("kernels", "weight_bytes", "activation_bytes", "kv_bytes", "flops"):
        assert predicted["totals"][column] == pytest.approx(real["totals"][column], rel=0.01)


def test_a_run_and_its_config_agree_on_memory(models, small):
    options = ("--batch", 4, "--context", 200, "--gpu", "L4")
    live = budget(small, "--life", SMALL.index(("gemma2", EAGER)) + 1, *options)["budget"]["memory"]
    # The engine also holds a few scales for each attention layer.
    assert live == pytest.approx(budget(models["gemma2"], *options)["budget"]["memory"], rel=1e-4)


def test_a_config_is_fetched_by_its_hub_name():
    document = budget(SMOL, "--batch", 1, "--context", 16, "--weight-dtype", "float32")
    assert (document["run"]["model"], document["budget"]["parameters"]) == (SMOL, 134_515_008)
