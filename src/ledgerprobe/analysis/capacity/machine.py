"""The GPU that a prediction is for, and how the engine is set up on it."""

from typing import NamedTuple

from ledgerprobe.analysis.findings.bound import DEFAULT_LAUNCH_NS
from ledgerprobe.hardware.gpus import GIB, Gpu

DEFAULT_MEMORY_SHARE = 0.9
_LARGE_FROM = 70 * GIB


class Machine(NamedTuple):
    gpu: Gpu | None
    memory_share: float = DEFAULT_MEMORY_SHARE  # that the engine may take, for everything
    launch_ns: float = DEFAULT_LAUNCH_NS  # the host's time for one
    max_requests: int | None = None  # in a step; None leaves these two at what engines choose for such a GPU
    max_tokens: int | None = None

    @property
    def request_limit(self) -> int:
        return self.max_requests or min(1024 if self._is_large else 256, self.token_limit)

    @property
    def token_limit(self) -> int:
        return self.max_tokens or (8192 if self._is_large else 2048)

    @property
    def _is_large(self) -> bool:
        """Engines raise their limits on the large GPUs that are new enough to have FP8."""
        return bool(self.gpu and self.gpu.fp8_flops_per_second and (self.gpu.memory_bytes or 0) >= _LARGE_FROM)

    @property
    def usable_bytes(self) -> int | None:
        visible = self.gpu.visible_bytes if self.gpu else None
        return visible and round(visible * self.memory_share)
