"""The environment variables through which the launcher, or a user, configures the probe."""

RUN = "LEDGERPROBE_RUN"
OBSERVE = "LEDGERPROBE_OBSERVE"
RECHECK_SECONDS = "LEDGERPROBE_RECHECK_SECONDS"
KERNEL_TIMING = "LEDGERPROBE_KERNEL_TIMING"

OBSERVE_MODES = ("when-new", "every-step")
DEFAULT_RECHECK_SECONDS = 60.0
