"""The environment variables through which the launcher, or a user, configures the probe."""

import os
from contextlib import suppress

RUN = "LEDGERPROBE_RUN"
OBSERVE = "LEDGERPROBE_OBSERVE"
RECHECK_SECONDS = "LEDGERPROBE_RECHECK_SECONDS"
KERNEL_TIMING = "LEDGERPROBE_KERNEL_TIMING"
MAX_OVERHEAD = "LEDGERPROBE_MAX_OVERHEAD"
EMULATED_DEVICE = "LEDGERPROBE_EMULATED_DEVICE"  # these three are the launcher's alone
EMULATED_MODEL = "LEDGERPROBE_EMULATED_MODEL"
EMULATOR_CACHES = "LEDGERPROBE_EMULATOR_CACHES"
DEVICE_TIMES = "LEDGERPROBE_DEVICE_TIMES"  # with which a test gives the emulated GPU durations

EVERY_STEP = "every-step"
OBSERVE_MODES = ("when-new", EVERY_STEP)
DEFAULT_RECHECK_SECONDS = 60.0
DEFAULT_MAX_OVERHEAD = 0.5  # per cent


def is_probed() -> bool:
    """Whether this process is to record a run."""
    return bool(os.environ.get(RUN))


def is_emulated() -> bool:
    """Whether this process is on the emulated GPU."""
    return bool(os.environ.get(EMULATED_DEVICE))


def times_kernels() -> bool:
    return os.environ.get(KERNEL_TIMING, "") not in ("", "0")


def times_are_kept() -> bool:
    """The emulated GPU's are stored only for a test, and even then no reader shows them."""
    return not is_emulated() or DEVICE_TIMES in os.environ


def percentage(given: str | float) -> float:
    with suppress(ValueError):
        if 0 < (number := float(str(given).removesuffix("%"))) <= 100:
            return number
    raise ValueError(f"the most overhead is a percentage above 0 and up to 100, not {given!r}")
