"""Builds small profiler traces of a made-up engine."""

import json

HIDDEN, INTERMEDIATE, QKV, VOCAB, LAYERS = 64, 160, 128, 1000, 4
CONFIG = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "torch_dtype": "bfloat16",
}
GEMM = "nvjet_tst_64x8"
ARGMAX = "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, at::native::ArgMaxOps<float>>>()"


def layer(rows, mixer=("vllm::reshape_and_cache_flash_kernel<bf16>()", "flash::flash_fwd_splitkv_kernel<Traits>()")):
    """Each kernel, with its operator and that operator's shapes."""
    stream = [rows, HIDDEN]
    norm = ("void vllm::fused_add_rms_norm_kernel<bf16>()", "_C::fused_add_rms_norm", [stream, stream, [HIDDEN]])

    def product(inputs, outputs):
        return GEMM, "aten::mm", [[rows, inputs], [inputs, outputs]]

    return [
        *(norm, product(HIDDEN, QKV), ("triton_poi_fused_3", None, None)),
        *((name, None, None) for name in mixer),
        *(product(HIDDEN, HIDDEN), norm, product(HIDDEN, 2 * INTERMEDIATE)),
        ("vllm::act_and_mul_kernel<bf16>()", "_C::silu_and_mul", [[rows, INTERMEDIATE], [rows, 2 * INTERMEDIATE]]),
        product(INTERMEDIATE, HIDDEN),
    ]


def forward(rows):
    return [kernel for _ in range(LAYERS) for kernel in layer(rows)] + layer(rows)[:1]


def head(rows):
    return [(GEMM, "aten::mm", [[rows, HIDDEN], [HIDDEN, VOCAB]]), (ARGMAX, None, None)]


class Trace:
    """Times are in microseconds. The device runs 1,000 behind the host, and each kernel takes 2."""

    def __init__(self, **header):
        self.header = {"deviceProperties": [{"name": "NVIDIA H100 80GB HBM3"}], **header}
        self.events = []
        self.now = 0

    def _event(self, category, name, start, duration, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": start, "dur": duration}
        self.events.append({**event, "args": args})

    def mark(self, name):
        self._event("user_annotation", name, self.now, 1)
        return self

    def call(self, name, duration=1, **args):
        self.now += 3
        self._event("cuda_runtime", name, self.now, duration, correlation=len(self.events), **args)
        self.now += duration - 1
        return len(self.events) - 1

    def kernel(self, name, correlation, at=None):
        self._event("kernel", name, 1000 + (self.now if at is None else at), 2, correlation=correlation, grid=[4, 1, 1])

    def eager(self, kernels, run=True, shapes=True):
        for name, operator, dims in kernels:
            if operator and shapes:
                recorded = {"Input Dims": dims, "Input type": ["c10::BFloat16"] * len(dims)}
                self._event("cpu_op", operator, self.now + 2.5, 2, **recorded)
            correlation = self.call("cudaLaunchKernel")
            if run:
                self.kernel(name, correlation)
        return self

    def replay(self, kernels):
        correlation = self.call("cudaGraphLaunch")
        for name, _, _ in kernels:
            self.kernel(name, correlation)
            self.now += 3
        return self

    def capture(self, kernels):
        self.call("cudaStreamBeginCapture")
        self.eager(kernels, run=False).call("cudaStreamEndCapture")
        return self

    def decode(self, rows):
        return self.mark(f"execute_context_0(0)_generation_{rows}({rows})")

    def write(self, path):
        path.write_text(json.dumps({"schemaVersion": 1, "traceEvents": self.events, **self.header}, indent=1))
        return path


def eager_trace(rows=2, **header):
    return Trace(**header).decode(rows).eager(forward(rows) + head(rows))
