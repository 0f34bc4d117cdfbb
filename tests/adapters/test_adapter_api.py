"""What docs/adapters.md promises, tried on its own example in a folder outside the project."""

import json
import re
import sys
from dataclasses import fields

import pytest
import tomllib
import torch
from torch import nn

from ledgerprobe import adapter
from ledgerprobe.store.reader import read_run
from tests.support.helpers import ROOT, ledgerprobe, report, select, total

PAGE = (ROOT / "docs/adapters.md").read_text()
SERVE = re.search(r'-- python -c "(.*)"', PAGE)[1]
WITH_RULES = 'name="toy", rules=__import__("pathlib").Path(__file__).with_name("rules.toml"),'


@pytest.fixture
def site(tmp_path):
    """The page's files, as an installer would leave them."""
    (folder := tmp_path / "site").mkdir()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (folder / name).write_text(text)
    ((group, entries),) = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"].items()
    register(folder, group, entries)
    return folder


def register(site, group, entries):
    (metadata := site / "toy_adapter-1.dist-info").mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Name: toy-adapter\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def serve(site, *options, code=SERVE):
    run = site.with_name(f"run{len(options)}")
    done = ledgerprobe("run", "-o", run, *options, "--", sys.executable, "-c", code, env={"PYTHONPATH": site})
    return run, done


@pytest.mark.slow
def test_a_toy_engines_adapter_records_its_ledger(site):
    document = report(run := serve(site)[0])
    assert (document["run"]["engine"], document["warnings"]) == ("toy", [])
    sizes = [(phase["phase"], phase["steps"], phase["tokens"]) for phase in document["phases"]]
    assert sizes == [("prefill", 1, 5), ("decode", 19, 38)]
    (log,) = read_run([run]).ranks
    assert sum(any(each.observation is not None for each in step.segment_runs()) for step in log.history.steps) < 5
    for layer in (0, 1):
        products = select(document["rows"], "mlp_proj", phase="decode", layer=layer)
        assert total(products, "weight_bytes") == 19 * 2 * 32 * 64 * 4
        assert total(products, "flops") == 38 * 2 * 2 * 32 * 64
    assert total(select(document["rows"], "sampler"), "kernels") == 20
    assert report(serve(site, "--observe", "every-step")[0])["rows"] == document["rows"]


@pytest.mark.slow
def test_a_fault_in_an_adapter_leaves_the_engine_serving(site):
    edit(site / "toy_adapter.py", 'probe.segment("head")', "1 / 0")
    run, done = serve(site, code=f"{SERVE}; print('served')")
    assert "served" in done.stdout
    assert any("ZeroDivisionError" in warning for warning in report(run)["warnings"])


@pytest.mark.slow
def test_a_profiles_rules_come_first_and_bad_ones_are_left_out(site):
    edit(site / "toy_adapter.py", 'name="toy",', WITH_RULES)
    run, _ = serve(site)

    def terms_of_silu(term):
        (site / "rules.toml").write_text(f"kernels = [{{ name = '^aten::silu$', terms = ['{term}'] }}]")
        done = ledgerprobe("report", run, "--by", "kernel", "--format", "json", env={"PYTHONPATH": site})
        return select(json.loads(done.stdout)["rows"], name="aten::silu")[0]["terms"], done.stderr

    assert terms_of_silu("softmax") == (["softmax"], "")
    terms, said = terms_of_silu("nonsense")
    assert terms == ["activation"]
    assert "rules.toml are left out: 'nonsense' is not a term" in said


@pytest.mark.slow
def test_an_installer_may_be_registered_without_a_profile(site):
    register(site, "ledgerprobe.adapters", {"toy_engine": "toy_adapter:install"})
    assert total(report(serve(site)[0])["phases"], "steps") == 20


def test_a_profile_that_cannot_be_loaded_is_left_out(site):
    (site / "toy_adapter.py").write_text("import absent_engine")
    _, done = serve(site, code="pass")
    assert "the adapter toy is left out: ModuleNotFoundError" in done.stderr


def test_a_cache_in_a_pool_counts_by_context_and_not_by_its_size(tmp_path):
    model, pool = nn.ModuleDict({"attn": nn.Identity()}), torch.ones(2, 1, 1, 1000, 8)
    with adapter.Probe(model, tmp_path, caches=[adapter.CacheLayer("attn", bytes_per_token=64)]) as probe:
        probe.map_model(model, pooled_caches={"attn": list(pool)})
        query, (keys, values) = torch.ones(1, 1, 1, 8), pool
        probe.begin_step("decode", (), [9])
        probe.segment("forward")
        nn.functional.scaled_dot_product_attention(query, keys, values)
        probe.end_step()
    totals = report(tmp_path)["totals"]
    assert totals["kv_bytes"] == 10 * 64
    assert totals["activation_bytes"] < 100


def test_the_page_names_all_that_is_promised():
    methods = [name for name in dir(adapter.Probe) if not name.startswith("_") and name not in ("step", "record")]
    names = [*adapter.__all__, *methods, *(field.name for field in fields(adapter.EngineProfile))]
    assert [name for name in names if not re.search(rf"`{name}\b", PAGE)] == []


def test_a_weight_that_its_module_does_not_hold_is_still_a_weight(tmp_path):
    model, packed, values = nn.ModuleDict({"up_proj": nn.Identity()}), torch.ones(8, 16), torch.ones(1, 8)
    with adapter.Probe(model, tmp_path) as probe:
        probe.map_model(model, other_weights={"up_proj": {"packed": packed}})
        with probe.step([1]):
            values @ packed
    (row,) = report(tmp_path)["rows"]
    assert (row["terms"], row["weight_bytes"]) == (["mlp_proj"], packed.nbytes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("engine.model, engine", "engine.renamed, engine", "the probe cannot attach (AttributeError: 'Engine' object"),
        ("import Engine\n", "import Renamed\n", "the probe cannot attach (ImportError: cannot import name 'Renamed'"),
        ("lengths.count(0)", "lengths.renamed", "the probe turned itself off (AttributeError: 'list' object"),
    ],
)
def test_an_engine_that_served_with_no_ledger_is_given_the_true_cause(site, old, new, cause):
    edit(site / "toy_adapter.py", old, new)
    _, done = serve(site, code=f"{SERVE}; print('served')")
    assert "served" in done.stdout
    assert done.stderr.splitlines()[-1].startswith(f"ledgerprobe: nothing was recorded, as {cause}")
