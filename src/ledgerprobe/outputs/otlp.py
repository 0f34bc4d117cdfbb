"""Chooses an OTLP exporter from `--otlp` and the standard variables."""

import os
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ledgerprobe.errors import InputError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_TRACES_PATH = "/v1/traces"


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _asked_for_by_environment() -> bool:
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").replace(" ", "").lower()
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return False
    return "otlp" in exporters.split(",") if exporters else bool(_setting("ENDPOINT"))


def span_exporter(url: str | None) -> "SpanExporter | None":
    """None if nothing asks for spans. The SDK reads headers, TLS and timeouts from the environment itself."""
    if url is None and not _asked_for_by_environment():
        return None
    protocol = _setting("PROTOCOL") or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        return GrpcExporter(endpoint=url)
    if protocol != "http/protobuf":
        raise InputError(f"OTEL_EXPORTER_OTLP_PROTOCOL: {protocol} is not supported; use http/protobuf or grpc")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    return OTLPSpanExporter(endpoint=None if url is None else _http_base(url) + _TRACES_PATH)


def _http_base(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InputError(f"--otlp {url}: expected a URL such as http://localhost:4318")
    return url.rstrip("/").removesuffix(_TRACES_PATH)
