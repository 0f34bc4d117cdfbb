"""A vLLM platform plugin that lets the CUDA wheel serve on a machine with no GPU."""

import os

_DEFAULTS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def select() -> str | None:
    """Name our platform class, or leave the choice to vLLM where it finds a GPU."""
    from vllm.platforms import cuda_platform_plugin, rocm_platform_plugin

    gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not gpus_hidden and (cuda_platform_plugin() or rocm_platform_plugin()):
        return None
    if gpus_hidden:  # vLLM takes an empty list for a Ray actor that awaits its GPU, and would keep Triton on
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    return "vllm_cpu_platform.platform.PlainCpuPlatform"
