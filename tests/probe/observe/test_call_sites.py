"""The lines that the probe notes for a launch."""

import gc
import importlib
import weakref

import pytest
import torch

from ledgerprobe import Probe
from ledgerprobe.probe.observe.call_sites import path_in_package
from ledgerprobe.probe.observe.direct.inductor import operators_at
from ledgerprobe.store.reader import read_run
from tests.support.explained import explain
from tests.support.helpers import diff, ledgerprobe

MODEL = """\
import torch


def double(x):
    return x + x


class Model(torch.nn.Linear):
    def forward(self, x):
        x = double(x)
        x = double(x)
        return super().forward(x)
"""
GENERATED = """\
    def call(self, args):
        # Topologically Sorted Source Nodes: [add, silu], Original ATen: [aten.add, aten.silu]
        stream0 = get_raw_stream(0)
        triton_poi_fused_add_silu_0.run(buf0, stream=stream0)
        triton_poi_fused_1.run(buf0, stream=stream0)
        # Unsorted Source Nodes: [], Original ATen: []
        triton_red_fused_2.run(buf0, stream=stream0)
"""


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Runs a model from a package of that name, which lies in somebody's home."""

    def recorded(package, source=MODEL, steps=1):
        folder = tmp_path / "home/somebody" / package / "models"
        folder.mkdir(parents=True)
        (folder / "toy.py").write_text(source)
        monkeypatch.syspath_prepend(folder.parents[1])
        model = importlib.import_module(f"{package}.models.toy").Model(4, 4, bias=False)
        with Probe(model, tmp_path / package, observe="every-step") as probe, torch.inference_mode():
            for _ in range(steps):
                x = torch.ones(1, 4)
                with probe.step([1], [5]):
                    model(x)
        return tmp_path / package

    return recorded


def test_a_launch_has_its_own_line_and_its_callers_by_their_path_in_the_package(record):
    run = record("first_engine")
    lines = [[(line["path"], line["line"]) for line in own["call_site"]] for own in explain(run)["launches"]]
    toy = "first_engine/models/toy.py"
    assert [own[:2] for own in lines[:2]] == [[(toy, 5), (toy, 10)], [(toy, 5), (toy, 11)]]
    assert lines[2][0] == (toy, 12)  # and not the line of PyTorch's `Linear`
    page = ledgerprobe("report", run, "--format", "html").stdout
    assert toy in page
    assert not any("somebody" in text for text in (page, *(path.read_text() for path in run.iterdir())))


def test_each_site_is_written_once(record):
    run = record("second_engine", steps=20)
    (stream,) = run.glob("rank-*.jsonl")
    assert stream.read_text().count('{"site"') == len(read_run([run]).ranks[0].sites) == 3


def test_a_line_that_moved_is_no_change_of_kernels(record):
    before, after = record("third_engine"), record("fourth_engine", "\n\n" + MODEL)
    assert explain(after)["launches"][0]["call_site"][0]["line"] == 7
    compared = diff(before, after, "--fail-on", "kernels")
    assert (compared["same_kernels"], compared["changes"]) == (True, [])


def test_looking_at_the_stack_keeps_no_tensor_alive(tmp_path):
    def step():
        x = torch.ones(4)
        return weakref.ref(x), x + 1

    gc.disable()
    try:
        with Probe(torch.nn.Identity(), tmp_path) as probe, probe.step([1]):
            assert step()[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("filename", "module", "path"),
    [
        ("/home/a/env/engine/layers/__init__.py", "engine.layers", "engine/layers/__init__.py"),
        ("/home/a/serve.py", "", "serve.py"),
        ("/home/a/built/elsewhere.py", "engine.layers", "elsewhere.py"),
        ("<eval_with_key>.3", "engine", None),
        ("/home/a/env/torch/nn/functional.py", "torch.nn", None),
    ],
)
def test_a_path_has_only_the_folders_of_its_package(filename, module, path):
    assert path_in_package(filename, {"__name__": module or "__main__", "__package__": module}) == path


def test_a_kernel_never_takes_the_operators_of_the_one_before(tmp_path):
    (path := tmp_path / "generated.py").write_text(GENERATED)
    assert [operators_at(str(path), line) for line in (4, 5, 7)] == [("aten.add", "aten.silu"), (), ()]
    assert operators_at(str(tmp_path / "removed.py"), 4) == ()
