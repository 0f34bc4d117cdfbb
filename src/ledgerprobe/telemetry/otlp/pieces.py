"""Cuts an OTLP request into smaller ones that hold the same spans or points."""

from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

# From a request down to its spans or points: the field that holds each level's parts.
_PARTS = {
    "ExportTraceServiceRequest": "resource_spans",
    "ResourceSpans": "scope_spans",
    "ScopeSpans": "spans",
    "ExportMetricsServiceRequest": "resource_metrics",
    "ResourceMetrics": "scope_metrics",
    "ScopeMetrics": "metrics",
}


def halves(signal: str, request: bytes) -> list[bytes]:
    """Empty if it holds only one span or point."""
    kind = ExportTraceServiceRequest if signal == "traces" else ExportMetricsServiceRequest
    first, second = kind.FromString(request), kind.FromString(request)
    early, late = _parts(first), _parts(second)
    while len(early) == 1:
        early, late = _parts(early[0]), _parts(late[0])
    if not (middle := len(early) // 2):
        return []
    del early[middle:], late[:middle]
    return [first.SerializeToString(), second.SerializeToString()]


def _parts(message: Any) -> Any:
    name = message.DESCRIPTOR.name
    if name == "Metric":
        return getattr(message, message.WhichOneof("data")).data_points
    return getattr(message, _PARTS[name]) if name in _PARTS else ()
