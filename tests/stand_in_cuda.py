"""Stand-ins for CUDA graphs, the driver and events, which need a GPU. The operators that they run are real."""

import itertools
from contextlib import contextmanager
from unittest.mock import patch

import torch
from cuda.bindings import driver
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

OK = driver.CUresult.CUDA_SUCCESS
TYPES = driver.CUgraphNodeType
_handles = itertools.count(1)
_nodes, _functions = {}, {}


class StandInGraph:
    """Records operators while it captures, and replays them on the same tensors where no dispatch mode sees."""

    capturing = None

    def capture_begin(self, pool=None):
        self.calls, self.nodes, self.edges, self.frontier = [], [], [], []
        StandInGraph.capturing = self

    def capture_end(self):
        StandInGraph.capturing = None

    def replay(self):
        with _disable_current_modes(), torch.inference_mode():
            for function, args, kwargs, results in self.calls:
                for kept, fresh in zip(results, tensors(function(*args, **kwargs)), strict=True):
                    if kept.data_ptr() != fresh.data_ptr():
                        kept.copy_(fresh)

    def add_node(self, name, kind=TYPES.CU_GRAPH_NODE_TYPE_KERNEL, grid=1):
        handle = next(_handles)
        _nodes[handle] = (kind, _functions.setdefault(name, len(_functions) + 1), grid)
        self.edges += [(parent, handle) for parent in self.frontier]
        self.nodes.append(handle)
        self.frontier = [handle]


def tensors(value):
    if isinstance(value, tuple | list | dict):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class StandInStream(TorchDispatchMode):
    """Lies beneath the probe, as the device does. An operator that works makes the kernels that `kernels_of` names."""

    def __init__(self, kernels_of=lambda name, args: [f"{name}_kernel"]):
        super().__init__()
        self._kernels_of = kernels_of

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = function._schema.name.partition("::")[2]
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors((args, kwargs))}
        made = any(tensor.untyped_storage().data_ptr() not in given for tensor in tensors(result))
        if (graph := StandInGraph.capturing) and "empty" not in name and (made or function._schema.is_mutable):
            graph.calls.append((function, args, kwargs, tensors(result)))
            for kernel in self._kernels_of(name, args):
                graph.add_node(kernel, grid=tensors((result, args))[0].numel())
        return result


@contextmanager
def capture(graph, pool=None, stream=None):
    graph.capture_begin(pool)
    try:
        yield
    finally:
        graph.capture_end()


def _as_nodes(handles):
    return [driver.CUgraphNode(handle) for handle in handles]


def _capture_info(stream):
    graph, states = StandInGraph.capturing, driver.CUstreamCaptureStatus
    if graph is None:
        return OK, states.CU_STREAM_CAPTURE_STATUS_NONE, 0, driver.CUgraph(0), [], [], 0
    count = len(graph.frontier)
    return OK, states.CU_STREAM_CAPTURE_STATUS_ACTIVE, 1, driver.CUgraph(1), _as_nodes(graph.frontier), [], count


def _get_nodes(graph, count=0):
    nodes = StandInGraph.capturing.nodes
    return OK, _as_nodes(nodes[::-1][:count]), len(nodes)  # the driver promises no order


def _get_edges(graph, count=0):
    edges = StandInGraph.capturing.edges
    return OK, _as_nodes(a for a, _ in edges[:count]), _as_nodes(b for _, b in edges[:count]), [], len(edges)


def _kernel_parameters(node):
    parameters = driver.CUDA_KERNEL_NODE_PARAMS()
    _, parameters.func, parameters.gridDimX = _nodes[int(node)]
    parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1
    parameters.blockDimX = 128
    return OK, parameters


STAND_IN_DRIVER = {
    "cuStreamGetCaptureInfo": _capture_info,
    "cuGraphGetNodes": _get_nodes,
    "cuGraphGetEdges": _get_edges,
    "cuGraphNodeGetType": lambda node: (OK, _nodes[int(node)][0]),
    "cuGraphKernelNodeGetParams": _kernel_parameters,
    "cuFuncGetName": lambda function: (OK, list(_functions)[int(function) - 1].encode()),
}


def no_driver(*_):
    raise RuntimeError("no driver")


@contextmanager
def stand_in_graphs(lists_nodes=True):
    calls = STAND_IN_DRIVER if lists_nodes else dict.fromkeys(STAND_IN_DRIVER, no_driver)
    with (
        patch.multiple(torch.cuda, CUDAGraph=type("CUDAGraph", (StandInGraph,), {}), graph=capture),
        patch.multiple(driver, **calls),
        patch.object(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, create=True),
    ):
        yield


class StandInDevice:
    """A clock for events: work takes device time after all that was enqueued before it. Waiting is an error."""

    def __init__(self):
        self.now_ms = self.busy_until_ms = 0.0
        device = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self, stream):
                self.at_ms = device.now_ms if stream == "idle" else max(device.now_ms, device.busy_until_ms)

            def query(self):
                return self.at_ms <= device.now_ms

            def elapsed_time(self, later):
                assert self.query() and later.query()
                return later.at_ms - self.at_ms

        self.patch = patch.multiple(torch.cuda, Event=Event, Stream=lambda _: "idle", current_stream=lambda _: "main")

    def enqueue(self, device_ms):
        self.busy_until_ms = max(self.busy_until_ms, self.now_ms) + device_ms
