"""What `Probe` takes in place of plain values, and what it refuses."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import report
from ledgerprobe import CacheLayer, Probe
from plain_model import Decoder


def ledger(run, tokens, cached, variant=0, **options):
    with Probe(model := Decoder(), run, **options) as probe, torch.inference_mode():
        for _ in range(4):
            with probe.step(tokens(), cached, variant):
                model(torch.arange(5))
    return report(os.fsdecode(run))


@pytest.mark.parametrize(
    "form",
    [torch.tensor, np.array, iter, lambda sizes: list(torch.tensor(sizes)), lambda sizes: np.array(sizes, np.float32)],
)
def test_sizes_may_be_tensors_or_arrays(tmp_path, form):
    given = ledger(tmp_path / "given", lambda: form([2, 3]), np.array([200, 100], np.uint8), torch.tensor(0))
    plain = ledger(tmp_path / "plain", lambda: [2, 3], [200, 100])
    assert (given["rows"], given["warnings"], given["phases"][0]["context_tokens"]) == (plain["rows"], [], 4 * 305)


@pytest.mark.parametrize("number", [str, np.int64, torch.tensor])
def test_options_may_be_text_paths_and_other_numbers(tmp_path, number):
    options = {"rank": number(1), "world_size": number(1), "recheck_seconds": number(60), "engine_version": 2.5}
    caches = [CacheLayer("layers.0", number(8), window=number(4))]
    name = Path(os.fsdecode(b"models/caf\xe9"))
    document = ledger(os.fsencode(tmp_path), lambda: [5], None, name=name, caches=caches, **options)
    assert (document["ranks"][0]["rank"], document["warnings"]) == (1, [])
    assert (document["run"]["model"], document["run"]["engine_version"]) == ("models/caf?", "2.5")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("rank", wrong) for wrong in ("first", 0.5, None, torch.arange(2))),
        ("world_size", ""),
        ("name", 7),
        ("engine", None),
        ("recheck_seconds", "soon"),
        ("caches", CacheLayer("a")),
        ("caches", [{"module": "a"}]),
        ("model", "gpt2"),
        ("run", None),
    ],
)
def test_a_wrong_option_is_refused_by_name_before_anything_is_written(tmp_path, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        Probe(**{"model": Decoder(), "run": tmp_path, name: value})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tokens", "cached", "cause"),
    [
        (5, None, "tokens must be a sequence"),
        (torch.ones(1, 5), None, "each of tokens must be a whole number, not a list"),
        ([2.5], None, "each of tokens"),
        ([5], [-1], "each of cached must be 0 or more"),
        ([2, 3], [0], "cached has 1"),
    ],
)
def test_a_wrong_step_is_named_at_once_and_stops_only_the_probe(tmp_path, capsys, tokens, cached, cause):
    warnings = ledger(tmp_path, lambda: tokens, cached)["warnings"]
    assert cause in warnings[0] and cause in capsys.readouterr().err
    assert not any("damaged" in warning for warning in warnings)
