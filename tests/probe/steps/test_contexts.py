"""A step's sizes and contexts, against a count of the attention mask."""

import random
from collections import Counter

import pytest
import torch

from ledgerprobe import CacheLayer, Probe
from ledgerprobe.store.reader import read_run


@pytest.mark.parametrize("windows", [(), (16,), (4, 30)])
def test_contexts_equal_the_mask_whether_or_not_single_tokens_are_listed(tmp_path, windows):
    choose, tokens, read, pairs = random.Random(0), 0, Counter(), Counter()
    caches = [CacheLayer(f"layer{window}", window=window) for window in windows]
    with Probe(torch.nn.Identity(), tmp_path, caches=caches) as probe:
        for _ in range(200):
            cached = [choose.randrange(40) for _ in range(choose.randrange(1, 9))]
            listed = [choose.randrange(1, 20) for _ in range(choose.randrange(len(cached) + 1))]
            probe.begin_step("mixed", listed, cached)
            probe.end_step()
            for added, before in zip(listed + [1] * len(cached), cached, strict=False):
                tokens += added
                for window in (0, *windows):
                    queries = range(before, before + added)
                    mask = [key for at in queries for key in range(at + 1) if not window or at - key < window]
                    read[window] += len(set(mask))
                    pairs[window] += len(mask)
    tally = read_run([tmp_path]).ranks[0].phases["mixed"]
    assert (tally.tokens, tally.context_tokens, tally.context_pairs) == (tokens, read, pairs)
