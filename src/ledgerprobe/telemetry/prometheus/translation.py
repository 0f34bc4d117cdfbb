"""Names as Prometheus translates them from OTLP, so that one query serves both paths."""

import re
from functools import cache

from ledgerprobe.telemetry.identity import Attributes, valid_text
from ledgerprobe.telemetry.names import Metric

_UNIT_SUFFIXES = {"s": "_seconds", "By": "_bytes", "By/s": "_bytes_per_second", "J": "_joules", "1": "_ratio"}


def metric_name(metric: Metric) -> str:
    """The name lacks a counter's `_total`."""
    return _plain(metric.name) + _UNIT_SUFFIXES.get(metric.unit, "")


def labels_of(attributes: Attributes) -> dict[str, str]:
    return {
        _plain(name): str(value).lower() if isinstance(value, bool) else valid_text(str(value))
        for name, value in attributes.items()
        if value is not None
    }


@cache
def _plain(name: str) -> str:
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"key_{plain}" if name[:1].isdigit() else plain
