"""`make zoo`: each architecture's scaled ledger on stock vLLM, against transformers' whole model."""

import os
from collections import Counter
from pathlib import Path

import pytest

from ledgerprobe.ledger.rules.operators import is_product
from ledgerprobe.ledger.steps import Shape
from ledgerprobe.sources.ledgers import ledgers_of
from ledgerprobe.store.reader import read_run
from tests.zoo.names import CHANGES

pytestmark = [pytest.mark.engine, pytest.mark.matrix]
TERMS = ("attn_proj", "mlp_proj", "routing", "moe", "lm_head")


@pytest.fixture(scope="module", params=CHANGES)
def directory(request, tmp_path_factory):
    """LEDGERPROBE_ZOO names a folder that keeps the runs, so that a change to the rules needs no new starts."""
    from tests.zoo.starts import record

    folder = Path(os.environ.get("LEDGERPROBE_ZOO") or tmp_path_factory.mktemp("zoo"), request.param)
    if not (folder / "run/run.json").exists():
        record(request.param, folder)
    return folder


@pytest.fixture(scope="module")
def ledger(directory):
    return ledgers_of(read_run([directory / "run"])).ranks[0]


def test_every_check_holds_and_nearly_every_byte_has_a_term(ledger):
    assert [check for check in ledger.checks if not check.holds] == []
    assert len(ledger.checks) >= 2 * 6
    assert [warning for warning in ledger.warnings if "no known term" in warning] == []


def test_weights_and_gemm_flops_by_term_equal_transformers(directory, ledger):
    from tests.zoo.reference import reference_of

    reference, weights, flops = reference_of(directory / "model"), Counter(), Counter()
    step = ledger.at(Shape("decode", 1, 64))
    assert [entry.name for entry in step if "gemm" in entry.terms] == []
    for entry in step:
        for term in set(TERMS) & set(entry.terms):
            weights[term] += entry.figures.values["weight_bytes"]
            if is_product(entry.name.partition(" > ")[0]) or entry.figures.values["weight_bytes"]:
                flops[term] += entry.figures.values["flops"]
    for term in TERMS:
        matrices, others = reference.matrices[term], reference.others[term]
        # A product may also do a residual add, with one FLOP for each of its outputs.
        added = reference.width * sum({term, "residual"} <= set(entry.terms) for entry in step)
        assert flops[term] - added == 2 * matrices, term
        sizes = (2, 4) if term == "routing" else (2,)  # Some routers are kept in 32 bits.
        assert any(0 <= weights[term] - size * matrices <= 4 * others for size in sizes), term


def test_each_layer_has_its_residual_adds(ledger):
    step = ledger.at(Shape("decode", 1, 64))
    layers = {entry.layer for entry in step} - {None}
    assert sum("residual" in entry.terms for entry in step) >= len(layers)
