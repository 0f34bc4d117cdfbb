"""Speculation and recurrent layers on stock SGLang, held to arithmetic and to the device's log."""

from tests.support.helpers import report, select, total
from tests.support.ledger_checks import assert_counts_equal_the_devices, budget
from tests.support.sglang.cases import for_production


@for_production()
def test_the_ledger_balances_and_counts_what_the_device_ran(directory):
    assert [check for check in report(directory / "run")["checks"] if not check["holds"]] == []
    assert_counts_equal_the_devices(directory)


@for_production("eagle3")
def test_steps_verify_their_drafts_and_each_pass_has_its_own_tokens(directory, answers):
    assert all(answer["asked"] == answer["given"] for answer in answers)
    document = report(directory / "run", "--phase", "decode")
    (phase,), drafter = document["phases"], select(document["rows"], "draft")
    assert phase["tokens"] == 4 * phase["requests"]
    mlp_flops = 6 * 4096 * 14336
    assert total(select(document["rows"], "mlp_proj", layer=1), "flops") == phase["tokens"] * mlp_flops
    # Two passes add a token to each request, and one more catches up with the verified tokens.
    assert total(select(drafter, "mlp_proj"), "flops") == (2 * phase["requests"] + phase["tokens"]) * mlp_flops
    scaled = select(budget(directory / "run", "--batch", 64, "--context", 2000), "draft")
    assert total(select(scaled, "attention"), "kv_bytes") == 3 * 64 * 2000 * 4096


@for_production("hybrid")
def test_recurrent_layers_have_their_kernels_and_their_state_in_both_phases(directory):
    document = report(directory / "run")
    state_bytes = 32 * 128 * 128 * 4
    for phase in document["phases"]:
        rows = select(document["rows"], "linear_attention", phase=phase["phase"], layer=1)
        assert state_bytes <= total(rows, "kv_bytes") / phase["requests"] < 2.1 * state_bytes
    assert document["warnings"] == []
