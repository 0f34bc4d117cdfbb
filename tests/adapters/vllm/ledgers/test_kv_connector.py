"""vLLM's example connector, which moves caches from inside the forward pass, on the emulated GPU."""

import pytest

from tests.support.helpers import report, select, total
from tests.support.ledger_checks import assert_counts_equal_the_devices, assert_each_kernel_equals_the_devices
from tests.support.vllm.cases import LLAMA_8B, Case
from tests.support.vllm.starts import start

CONNECTOR = {
    "kv_connector": "ExampleConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"shared_storage_path": "stored-caches"},
}


@pytest.mark.engine
@pytest.mark.matrix
def test_its_stores_and_loads_are_counted_as_they_happen(tmp_path):
    # The connector cannot load a prompt that it stored in chunks, so every step has room for whole prompts.
    settings = {"kv_transfer_config": CONNECTOR, "enable_prefix_caching": False, "max_num_batched_tokens": 8192}
    start(Case(LLAMA_8B, settings), tmp_path)
    assert_counts_equal_the_devices(tmp_path)
    assert_each_kernel_equals_the_devices(tmp_path)
    rows = report(tmp_path / "run", "--by", "kernel")["rows"]
    stores, loads = (select(rows, "input_prep", name=name) for name in ("aten::index", "aten::index_put_"))
    # 12 prompts in 3 layers. Each moves the 576 tokens that fill whole blocks, with 4,096 bytes a token.
    assert (total(stores, "kernels"), total(loads, "kernels")) == (36, 36)
    assert total(stores, "kv_bytes") == total(loads, "kv_bytes") == 36 * 576 * 4096
    assert not select(rows, "draft")
