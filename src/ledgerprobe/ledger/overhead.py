"""What the probe itself cost, and what it let go."""

from ledgerprobe.ledger.record import Record


class Overhead(Record):
    """Sums since the engine began to serve. Times are measured in the engine's process."""

    counting_ns: int = 0  # in the hooks of ordinary steps
    observing_ns: int = 0
    writing_ns: int = 0
    kernel_timing_ns: int = 0
    skipped_observations: int = 0  # passes that the budget left unobserved
    dropped_steps: int = 0  # while the disk took nothing
    estimated_steps: int = 0  # of which the budget allowed only times and sizes
