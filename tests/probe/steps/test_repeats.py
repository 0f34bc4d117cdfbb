"""A repeated step's contexts are worked out from those of the step that it repeats."""

import random
import time

import pytest
import torch

from ledgerprobe import Probe
from ledgerprobe.ledger.model import CacheLayer
from ledgerprobe.store import writer
from ledgerprobe.store.reader import read_run


def decode_in_full(probe, cached):
    probe.begin_step("decode", None, cached)
    probe.segment("forward")
    probe.end_step(may_repeat=True)


def decode_briefly(probe):
    probe.repeats.start_ns = time.perf_counter_ns()
    assert probe.repeats.start_ns < probe.repeats.until_ns
    probe.repeats.finish()


def probe_with(run, windows):
    caches = [CacheLayer(module=f"layer{window}", window=window) for window in windows]
    return Probe(torch.nn.Identity(), run, caches=caches)


def decode_tally(run):
    return read_run([run]).ranks[0].phases["decode"]


@pytest.mark.parametrize("windows", [(), (16,), (4, 30)])
def test_contexts_grow_into_their_windows(tmp_path, windows):
    choose, lengths = random.Random(0), []
    with probe_with(tmp_path, windows) as probe:
        for _ in range(20):
            cached = [choose.randrange(1, 40) for _ in range(choose.randrange(1, 9))]
            for step in range(choose.randrange(1, 30)):
                if step == 0 or not probe.repeats.until_ns:  # a new size is observed first
                    decode_in_full(probe, cached)
                else:
                    decode_briefly(probe)
                lengths += (cached := [before + 1 for before in cached])
                if choose.random() < 0.1:
                    probe._writer.flush()
    assert probe.repeats.count > 200
    expected = {0: sum(lengths)} | {window: sum(min(length, window) for length in lengths) for window in windows}
    tally = decode_tally(tmp_path)
    assert (tally.tokens, tally.context_tokens, tally.context_pairs) == (len(lengths), expected, expected)


def test_steps_dropped_for_a_hung_disk_do_not_shorten_later_contexts(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_STEPS_QUEUED", 3)
    with probe_with(tmp_path, ()) as probe, probe._writer._lock:
        for before in (8, 9, 10):
            decode_in_full(probe, [before])
        for _ in range(10):
            decode_briefly(probe)
        decode_in_full(probe, [21])
    assert decode_tally(tmp_path).context_tokens == {0: 20 + 21 + 22}


def test_the_time_of_one_repeat_a_flush_stands_for_all(tmp_path):
    with probe_with(tmp_path, ()) as probe, probe._writer._lock:
        for before in (8, 9, 10):
            decode_in_full(probe, [before])
        repeats, sampled = probe.repeats, 0
        for step in range(10):
            repeats.start_ns = time.perf_counter_ns()
            if repeats.times_itself:
                repeats.begun_ns, sampled = repeats.start_ns + 10**9, sampled + 1
            repeats.finish()
            if step == 4:
                probe._writer.flush()
    assert sampled == 2
    assert read_run([tmp_path]).ranks[0].overhead.counting_ns == pytest.approx(10 * 10**9, rel=0.05)
