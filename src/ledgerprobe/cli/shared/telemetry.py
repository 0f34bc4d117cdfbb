"""The options that `run` and `export` share."""

import math
from typing import TYPE_CHECKING

import click

from ledgerprobe.errors import InputError

if TYPE_CHECKING:
    from ledgerprobe.telemetry.feeds import ExportSettings

SPAN_INTERVAL = click.option(
    "--span-interval",
    type=click.FloatRange(0, 10**9),
    default=300.0,
    metavar="SECONDS",
    help="Time between traced steps of one rank and phase; 0 sends all.  [default: 300]",
)
LAYER_SERIES = click.option(
    "--layer-series",
    type=click.IntRange(min=0),
    default=2048,
    metavar="N",
    help="The most metric series by layer on one rank; 0 sends none.  [default: 2048]",
)


def settings_of(span_interval: float, layer_series: int, shift_ns: int = 0) -> "ExportSettings":
    from ledgerprobe.telemetry.feeds import ExportSettings
    from ledgerprobe.telemetry.otlp.destinations import metric_interval_seconds

    if math.isnan(span_interval):
        raise InputError("--span-interval: expected a number of seconds")
    return ExportSettings(round(span_interval * 1e9), round(metric_interval_seconds() * 1e9), layer_series, shift_ns)
