"""What `explain` and `diff` say of launches in CUDA graphs and in compiled code."""

import inspect
from pathlib import Path

import torch
from cuda.bindings import driver
from torch._inductor.runtime.cache_dir_utils import cache_dir

from ledgerprobe import Probe
from tests.support.explained import explain
from tests.support.helpers import diff, ledgerprobe


@torch.compile
def gated(x):
    return torch.sigmoid(x) * x.cos()


def launch_unseen(name, blocks=1):
    _, function = driver.cuModuleGetFunction(0, name.encode())
    driver.cuLaunchKernel(function, blocks, 1, 1, 128, 1, 1, 0, torch.cuda.current_stream().cuda_stream, 0, 0)


@torch.inference_mode()
def serve(run, after_product):
    """Captures graphs of one and of two tokens, and replays only the first."""
    model, graphs = torch.nn.ModuleList(torch.nn.Linear(8, 8, bias=False) for _ in range(2)), {}
    inputs = {size: torch.ones(size, 8) for size in (1, 2)}
    for x in inputs.values():
        after_product(model[0](x))
    with Probe(model, run) as probe:
        probe.begin_startup()
        probe.begin_capture()
        for size, x in inputs.items():
            graphs[size] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graphs[size]):
                after_product(model[1](model[0](x)))  # the captured line
        probe.end_capture()
        probe.end_startup()
        for _ in range(3):
            with probe.step([1], [5]):
                graphs[1].replay()
    return run


def test_a_replayed_launch_has_the_line_at_which_it_was_captured(tmp_path):
    def unseen_then_gated(x):
        launch_unseen("opaque_kernel")
        gated(x)

    product, _, opaque, compiled = explain(serve(tmp_path, unseen_then_gated))["launches"]
    line = product["call_site"][0]
    assert product["in_graph"] and line["path"].endswith(Path(__file__).name)
    assert inspect.getsource(inspect.getmodule(serve)).split("\n")[line["line"] - 1].endswith("# the captured line")
    assert (opaque["name"], opaque["call_site"], opaque["operands"]) == ("opaque_kernel", None, None)

    assert set(compiled["fused_operators"]) == {"aten.sigmoid", "aten.cos", "aten.mul"}
    generated = Path(cache_dir(), compiled["generated_file"]).read_text().split("\n")
    assert f"{compiled['name']}.run(" in generated[compiled["call_site"][0]["line"] - 1]


def test_a_kernel_that_changed_only_in_a_graph_which_no_step_replayed_is_named(tmp_path):
    before = serve(tmp_path / "a", lambda x: launch_unseen("tail_kernel", len(x)))
    wider = serve(tmp_path / "b", lambda x: launch_unseen("tail_kernel", len(x) ** 2))
    (change,) = diff(before, wider)["changes"]
    assert (change["name"], change["differences"]) == ("tail_kernel", [{"aspect": "grid", "a": "2x1x1", "b": "4x1x1"}])

    def with_a_split(x):
        launch_unseen("tail_kernel", len(x))
        if len(x) > 1:
            launch_unseen("split_kernel")

    printed = ledgerprobe("diff", before, serve(tmp_path / "c", with_a_split)).stdout
    assert printed.startswith("The kernels are not the same. In B, split_kernel was added.\n")
