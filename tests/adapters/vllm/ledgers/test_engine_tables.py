"""What the adapter reads from vLLM's own tables and statistics, which no start here fills."""

from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.slow


def table(*columns):
    """Each is a replica's tokens, its requests, and whether its batch is a dummy."""
    return torch.tensor([[tokens, 0, 0, 0, 0, requests, is_dummy] for tokens, requests, is_dummy in columns]).T


def test_an_idle_replicas_token_is_not_among_those_that_are_shared():
    from ledgerprobe_vllm.steps import shared_batch

    agreed = table((300, 2, 0), (1, 1, 1), (7, 7, 0))
    assert shared_batch(agreed, 0, (300, 2)) == shared_batch(agreed, 1, None) == (307, 9)


@pytest.mark.parametrize("own", [(299, 2), None])
def test_a_table_that_contradicts_this_replica_is_not_trusted(own):
    from ledgerprobe_vllm.steps import shared_batch

    with pytest.raises(ValueError, match="other rows"):
        shared_batch(table((300, 2, 0), (1, 1, 1)), 0, own)


def test_nixls_statistics_give_its_bytes_alone_and_among_other_connectors():
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiKVConnectorStats
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.stats import NixlKVConnectorStats

    from ledgerprobe_vllm.connector import bytes_sent

    statistics = NixlKVConnectorStats()
    for size in (4096, 100):
        statistics.record_transfer(SimpleNamespace(xferDuration=1, postDuration=1, totalBytes=size, descCount=1))
    assert bytes_sent(statistics) == bytes_sent(MultiKVConnectorStats({"NixlConnector": statistics})) == 4196
    assert bytes_sent(None) == 0
