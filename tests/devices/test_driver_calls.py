"""The calls that need a GPU, held against the real packages' signatures and documentation."""

import ast
import inspect
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from cuda.bindings import driver

from helpers import BIN, ROOT, clean_environment, report
from ledgerprobe.probe import graph_nodes
from ledgerprobe.store.reader import read_run
from ledgerprobe_vllm import libraries
from stand_in_cuda import STAND_IN_DRIVER, StandInGraph

RESULTS = {
    "cuStreamGetCaptureInfo": [
        "captureStatus_out",
        "id_out",
        "graph_out",
        "dependencies_out",
        "edgeData_out",
        "numDependencies_out",
    ],
    "cuGraphGetNodes": ["nodes", "numNodes"],
    "cuGraphGetEdges": ["from", "to", "edgeData", "numEdges"],
    "cuGraphNodeGetType": ["typename"],
    "cuGraphKernelNodeGetParams": ["nodeParams"],
    "cuFuncGetName": ["name"],
    "cuKernelGetName": ["name"],
}


def test_every_driver_call_that_the_probe_makes_is_checked():
    assert set(re.findall(r"driver\.(cu[A-Z]\w+)", inspect.getsource(graph_nodes))) == RESULTS.keys()


@pytest.mark.parametrize("name", RESULTS)
def test_a_driver_call_takes_and_returns_what_the_stand_in_does(name):
    documentation = getattr(driver, name).__doc__
    assert re.findall(r"^(\w+) : ", documentation.partition("Returns\n-------")[2], re.MULTILINE) == RESULTS[name]
    if name in STAND_IN_DRIVER:
        parameters = documentation.splitlines()[0].count(",") + 1
        assert len(inspect.signature(STAND_IN_DRIVER[name]).parameters) == parameters


THROUGH_THE_BINDINGS = """
import sys, torch, stand_in_libcuda
from ledgerprobe import Probe
from stand_in_cuda import TYPES, StandInStream, capture

stand_in_libcuda.install()
model, x = torch.nn.Linear(4, 6, bias=False), torch.ones(2, 4)
stream = StandInStream(lambda name, args: [f"{name}_kernel", *["split_k_reduce"] * (name == "linear")])
with Probe(model, sys.argv[1]) as probe, torch.inference_mode():
    with stream, capture(graph := torch.cuda.CUDAGraph()):
        y = model(x)
        graph.add_node("", TYPES.CU_GRAPH_NODE_TYPE_EVENT_RECORD)
        graph.add_node("", TYPES.CU_GRAPH_NODE_TYPE_MEMSET)
        graph.add_node("unseen_kernel", grid=7)
        y.sin()
    with probe.step([2]):
        graph.replay()
"""


def test_nodes_are_listed_and_tied_through_the_real_bindings(tmp_path):
    environment = clean_environment({"PYTHONPATH": ROOT / "tests"})
    subprocess.run([BIN / "python", "-c", THROUGH_THE_BINDINGS, tmp_path], env=environment, check=True)
    (rank,) = read_run([tmp_path]).ranks
    (observation,), (program,) = rank.observations.values(), rank.programs.values()
    assert [
        (launch.name, [(node.kind, node.name, node.grid, node.block) for node in observation.nodes_of(index)])
        for index, launch in enumerate(program.launches)
    ] == [
        ("aten::linear", [("kernel", name, (12, 1, 1), (128, 1, 1)) for name in ("linear_kernel", "split_k_reduce")]),
        ("memset", [("memset", "memset", None, None)]),
        ("unseen_kernel", [("kernel", "unseen_kernel", (7, 1, 1), (128, 1, 1))]),
        ("aten::sin", [("kernel", "sin_kernel", (12, 1, 1), (128, 1, 1))]),
    ]
    assert [report(tmp_path)["totals"][count] for count in ("graph_kernels", "host_launches")] == [4, 1]


def test_the_node_types_exist():
    assert all(hasattr(driver.CUgraphNodeType, f"CU_GRAPH_NODE_TYPE_{name}") for name in graph_nodes._KINDS)


def test_torchs_graph_class_goes_through_the_hooked_methods():
    for method in ("capture_begin", "capture_end", "replay"):
        assert inspect.isfunction(vars(torch.cuda.CUDAGraph)[method])
        assert hasattr(StandInGraph, method)
    assert "self.cuda_graph.capture_begin(" in inspect.getsource(torch.cuda.graph.__enter__)
    assert "self.cuda_graph.capture_end()" in inspect.getsource(torch.cuda.graph.__exit__)
    assert vars(torch.cuda.CUDAGraph).get("__dict__")  # the probe keeps a graph's program on it


def test_the_stream_and_event_calls_exist():
    assert (
        "def _cuda_getCurrentRawStream(device"
        in Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    )
    inspect.signature(torch.cuda.Event.__new__).bind(None, enable_timing=True)
    inspect.signature(torch.cuda.Event.record).bind(None, "stream")
    inspect.signature(torch.cuda.Event.elapsed_time).bind(None, "later")
    inspect.signature(torch.cuda.Event.query).bind(None)
    inspect.signature(torch.cuda.Stream.__new__).bind(None, "device")


@pytest.mark.parametrize("target", [target for target, _ in libraries.CALLS])
def test_vllm_has_each_library_entry_point(target):
    module, _, path = target.partition(":")
    source = Path(find_spec("vllm").origin).parents[1].joinpath(module.replace(".", "/") + ".py").read_text()
    nodes = list(ast.walk(ast.parse(source)))
    defined = {getattr(node, "name", None) for node in nodes}
    defined |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    assert set(path.split(".")) <= defined
