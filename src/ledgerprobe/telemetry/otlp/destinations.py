"""Where each signal goes, from `--otlp` and the standard variables."""

import base64
import math
import os
import re
from pathlib import Path
from typing import Literal
from urllib.parse import SplitResult, unquote, urlsplit

from ledgerprobe.errors import InputError
from ledgerprobe.telemetry.otlp.transport import Connection, Destination, GrpcDestination, HttpDestination, SendError

__all__ = ["SendError", "Signal", "destinations", "metric_interval_seconds"]

Signal = Literal["traces", "metrics"]
SIGNALS: tuple[Signal, ...] = ("traces", "metrics")
_DEFAULT_ENDPOINTS = {"http/protobuf": "http://localhost:4318", "grpc": "http://localhost:4317"}
_ON_GRPCS_PORT = re.compile(r"https?://[^/]+:4317/?")
_HEADER = re.compile(r"\s*[A-Za-z0-9_.-]+\s*=[ -~]*")
_TIMEOUT_SECONDS = 10.0
_METRIC_INTERVAL_SECONDS = 30.0
# The specification's timeouts are in milliseconds, but engines share them with Python's SDK, which reads seconds.
_SMALLEST_IN_MILLISECONDS = 100


def destinations(url: str | None) -> dict[Signal, Destination]:
    """Empty if nothing asks for telemetry. Connects to nothing yet."""
    return {signal: _destination(signal, url) for signal in SIGNALS if _is_wanted(signal, url)}


def metric_interval_seconds() -> float:
    milliseconds = _positive_number("OTEL_METRIC_EXPORT_INTERVAL")
    return milliseconds / 1000 if milliseconds else _METRIC_INTERVAL_SECONDS


def _variable(signal: Signal, setting: str) -> str:
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}"
    return own if _value(own) else f"OTEL_EXPORTER_OTLP_{setting}"


def _value(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _positive_number(variable: str) -> float | None:
    if not (text := _value(variable)):
        return None
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise InputError(f"{variable}: expected a positive number of milliseconds, not {text!r}")


def _is_wanted(signal: Signal, url: str | None) -> bool:
    exporters = _value(f"OTEL_{signal.upper()}_EXPORTER").replace(" ", "").lower()
    if url is not None:
        return exporters != "none"
    if _value("OTEL_SDK_DISABLED").lower() == "true":
        return False
    return "otlp" in exporters.split(",") if exporters else bool(_value(_variable(signal, "ENDPOINT")))


def _destination(signal: Signal, url: str | None) -> Destination:
    source = _variable(signal, "ENDPOINT") if url is None else "--otlp"
    endpoint = _value(source) if url is None else url
    # Some engines read the same variables and take gRPC for granted, so users name that port and no protocol.
    usual = "grpc" if _ON_GRPCS_PORT.fullmatch(endpoint) else "http/protobuf"
    protocol = "grpc" if endpoint.startswith("grpc://") else _value(_variable(signal, "PROTOCOL")) or usual
    if protocol not in _DEFAULT_ENDPOINTS:
        raise InputError(f"{_variable(signal, 'PROTOCOL')}: {protocol} is not supported; use http/protobuf or grpc")
    if url is None:
        endpoint = endpoint or _DEFAULT_ENDPOINTS[protocol]
    address = _parse(source, endpoint, protocol)
    connection = _connection(signal, address)
    host = address.netloc.rpartition("@")[2]
    if protocol == "grpc":
        insecure = _value(_variable(signal, "INSECURE")).lower()
        plain_by_name = address.scheme == "grpc" and not connection.certificate and insecure != "false"
        plain = address.scheme == "http" or (address.scheme != "https" and (insecure == "true" or plain_by_name))
        return GrpcDestination(signal, host, not plain, connection)
    path = address.path
    if signal.upper() not in source:  # a signal's own endpoint is used as it stands
        path = f"{path.rstrip('/').removesuffix('/v1/traces').removesuffix('/v1/metrics')}/v1/{signal}"
    return HttpDestination(signal, address._replace(netloc=host, path=path, fragment=""), connection)


def _parse(source: str, endpoint: str, protocol: str) -> SplitResult:
    schemes = ("http", "https", "grpc", "") if protocol == "grpc" else ("http", "https")
    try:
        address = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        plain_text = endpoint.isascii() and endpoint.isprintable() and " " not in endpoint
        if plain_text and address.scheme in schemes and address.hostname and address.port != 0:
            return address
    except ValueError:
        pass
    # The value is not repeated, as it may hold a password.
    raise InputError(f"{source}: expected a URL such as http://localhost:4318 or grpc://localhost:4317")


def _connection(signal: Signal, address: SplitResult) -> Connection:
    timeout = _positive_number(_variable(signal, "TIMEOUT")) or _TIMEOUT_SECONDS
    compression = _value(_variable(signal, "COMPRESSION")).lower() or "none"
    if compression not in ("gzip", "none"):
        raise InputError(f"{_variable(signal, 'COMPRESSION')}: {compression} is not supported; use gzip or none")
    certificate, client_certificate, client_key = (
        _file(_variable(signal, name)) for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
    )
    connection = Connection(
        _headers(_variable(signal, "HEADERS"), address),
        timeout / 1000 if timeout >= _SMALLEST_IN_MILLISECONDS else timeout,
        compression == "gzip",
        certificate,
        client_certificate,
        client_key,
        bool(address.query),
    )
    if files := [str(file) for file in (certificate, client_certificate, client_key) if file]:
        try:
            connection.tls_context()
        except OSError as error:
            raise InputError(f"{', '.join(files)}: not usable for TLS: {error.strerror}") from error
    return connection


def _headers(variable: str, address: SplitResult) -> dict[str, str]:
    headers: dict[str, str] = {}
    if address.username:
        credentials = f"{unquote(address.username)}:{unquote(address.password or '')}"
        headers["authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    for pair in filter(str.strip, _value(variable).split(",")):
        if not _HEADER.fullmatch(unquote(pair)):
            raise InputError(f"{variable}: expected name=value pairs, separated by commas")
        name, _, value = pair.partition("=")
        headers[name.strip().lower()] = unquote(value).strip()
    return headers


def _file(variable: str) -> Path | None:
    if (name := _value(variable)) and not os.path.isfile(name):
        raise InputError(f"{variable}: {name} is not a file")
    return Path(name) if name else None
