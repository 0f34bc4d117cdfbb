"""Sends one OTLP request over HTTP or gRPC, and says what became of it.

The SDK's exporters take only its own objects, which cost ten times as much to encode, and they report neither the cause
of a failure nor a partial success.
"""

import gzip
import math
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http.client import BadStatusLine, HTTPException, UnknownProtocol, responses
from pathlib import Path
from typing import Any, Literal, Protocol
from urllib.error import HTTPError, URLError
from urllib.parse import SplitResult
from urllib.request import HTTPRedirectHandler, HTTPSHandler, ProxyHandler, Request, build_opener, getproxies

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from ledgerprobe import __version__

# Waiting helps only a `busy` collector. A `misconfigured` one takes no request at all. The rest are about this request.
Failure = Literal["busy", "misconfigured", "too large", "refused", "partly taken"]
_USER_AGENT = f"ledgerprobe/{__version__}"
_PROTOBUF = "application/x-protobuf"
_LONGEST_REPLY, _LONGEST_CAUSE = 2**16, 200
_TAKEN_ANYWHERE_BYTES = 100_000
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")  # out of any proxy's reach
_GRPC_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}
_GRPC_BUSY = {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}
_GRPC_MISCONFIGURED = {"UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED", "NOT_FOUND"}
_HTTP_FAILURES: dict[int, Failure] = {
    **dict.fromkeys((429, 502, 503, 504), "busy"),
    **dict.fromkeys((*range(300, 400), 401, 403, 404, 405, 407, 415, 501), "misconfigured"),
    413: "too large",
}
_TOO_OLD = re.compile("too old|too far behind|out of bounds|out of order", re.IGNORECASE)
_TOO_LARGE = re.compile("larger than max|body too large", re.IGNORECASE)
_WELL_KNOWN = re.compile(
    f"{_TOO_OLD.pattern}|{_TOO_LARGE.pattern}|duplicate sample|rate limit|trace_too_large"
    "|connection refused|handshake failed|certificate verify failed|DNS resolution failed",
    re.IGNORECASE,
)


class SendError(Exception):
    def __init__(self, failure: Failure, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.failure = failure
        self.retry_after = retry_after

    @property
    def is_about_age(self) -> bool:
        return bool(_TOO_OLD.search(str(self)))


@dataclass(frozen=True)
class Connection:
    headers: dict[str, str]
    timeout_seconds: float
    gzip: bool
    certificate: Path | None
    client_certificate: Path | None
    client_key: Path | None
    has_query: bool

    def quote(self, answer: str) -> str:
        """An answer may repeat a credential of ours in any encoding, so it is shown only if we sent none."""
        has_credentials = self.headers or self.has_query or any("@" in proxy for proxy in getproxies().values())
        if not (has_credentials and answer.strip()):
            return " ".join(answer.split())[:_LONGEST_CAUSE]
        known = _WELL_KNOWN.search(answer)
        return known[0].lower() if known else "the answer is not shown, as it may quote a credential"

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.certificate)
        if self.client_certificate:
            # With no password given, an encrypted key would prompt on the engine's terminal.
            context.load_cert_chain(self.client_certificate, self.client_key, password="")
        return context


class Destination(Protocol):
    signal: str
    label: str  # its address, with no secret

    def send(self, request: bytes) -> str | None:
        """Returns the collector's warning, if any. Raises SendError unless it took all. An empty request is valid."""


class _NoRedirects(HTTPRedirectHandler):
    """Following one would turn the POST into a GET, and a login page would pass for success."""

    def redirect_request(self, *_arguments: Any) -> None:
        return None


class HttpDestination:
    def __init__(self, signal: str, address: SplitResult, connection: Connection) -> None:
        self.label = address._replace(query="").geturl()
        self.signal, self._url, self._connection = signal, address.geturl(), connection
        secure = [HTTPSHandler(context=connection.tls_context())] if address.scheme == "https" else []
        proxies = ProxyHandler({} if _LOOPBACK.fullmatch(address.netloc) else None)
        self._opener = build_opener(_NoRedirects, proxies, *secure)
        self._headers = {"user-agent": _USER_AGENT, **connection.headers, "content-type": _PROTOBUF}
        if connection.gzip:
            self._headers["content-encoding"] = "gzip"

    def send(self, request: bytes) -> str | None:
        body = gzip.compress(request, compresslevel=1) if self._connection.gzip else request
        post = Request(self._url, body, self._headers, method="POST")
        try:
            with self._opener.open(post, timeout=self._connection.timeout_seconds) as response:
                reply, content_type = response.read(_LONGEST_REPLY), response.headers.get_content_type()
        except HTTPError as error:
            with error:
                raise _http_failure(error, self._connection) from error
        except (OSError, HTTPException) as error:
            reason = error.reason if isinstance(error, URLError) else error
            failure: Failure = "misconfigured" if isinstance(reason, ssl.SSLCertVerificationError) else "busy"
            if isinstance(reason, BrokenPipeError | ConnectionResetError) and len(body) > _TAKEN_ANYWHERE_BYTES:
                failure = "too large"  # a proxy that hangs up on a large body can take its own 413 with it
            if isinstance(reason, BadStatusLine | UnknownProtocol) and not isinstance(reason, OSError):
                failure, reason = "misconfigured", "the answer was not HTTP; for gRPC, use grpc://"
            raise SendError(failure, getattr(reason, "strerror", None) or str(reason)) from error
        if content_type == "text/html":
            raise SendError("misconfigured", "the answer was a web page, so this is not an OTLP endpoint")
        return _check_all_taken(self.signal, reply, self._connection) if content_type == _PROTOBUF else None


def _http_failure(error: HTTPError, connection: Connection) -> SendError:
    detail = ""
    with suppress(OSError, HTTPException, DecodeError):
        body, content_type = error.read(_LONGEST_REPLY), error.headers.get_content_type()
        if content_type == _PROTOBUF:
            detail = status_pb2.Status.FromString(body).message
        elif content_type != "text/html":
            detail = body.decode(errors="replace")
    # The Collector answers 400 to a request over its limit.
    failure = _HTTP_FAILURES.get(error.code, "too large" if _TOO_LARGE.search(detail) else "refused")
    status = f"HTTP {error.code} {responses.get(error.code, '')}".strip()  # the server's own phrase is free text too
    cause = ": ".join(filter(None, (status, connection.quote(detail))))
    return SendError(failure, cause, _seconds_until(error.headers.get("retry-after", "")))


def _seconds_until(retry_after: str) -> float:
    with suppress(ValueError):
        return seconds if math.isfinite(seconds := float(retry_after)) else 0
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


class GrpcDestination:
    def __init__(self, signal: str, target: str, secure: bool, connection: Connection) -> None:
        import grpc  # type: ignore[import-untyped]

        self.label = f"grpc://{target}"
        self.signal, self._connection = signal, connection
        # By default a channel waits up to two minutes before it looks for a collector that has come back.
        options = [("grpc.primary_user_agent", _USER_AGENT), ("grpc.max_reconnect_backoff_ms", 2000)]
        options.append(("grpc.enable_http_proxy", int(not _LOOPBACK.fullmatch(target))))
        compression = grpc.Compression.Gzip if connection.gzip else grpc.Compression.NoCompression
        if secure:
            files = (connection.certificate, connection.client_key, connection.client_certificate)
            root, key, chain = (file.read_bytes() if file else None for file in files)
            credentials = grpc.ssl_channel_credentials(root, (key or chain) if chain else None, chain)
            self._channel = grpc.secure_channel(target, credentials, options, compression)
        else:
            self._channel = grpc.insecure_channel(target, options, compression)

    def send(self, request: bytes) -> str | None:
        import grpc

        export = self._channel.unary_unary(_GRPC_METHODS[self.signal])
        try:
            reply = export(request, self._connection.timeout_seconds, tuple(self._connection.headers.items()))
        except grpc.RpcError as error:
            code, detail, delay = error.code().name, error.details() or "", next(_retry_delays(error), None)
            failure: Failure = "too large" if _TOO_LARGE.search(detail) else "refused"
            if code in _GRPC_BUSY or (code == "RESOURCE_EXHAUSTED" and delay is not None):
                failure = "busy"
            elif code in _GRPC_MISCONFIGURED:
                failure = "misconfigured"
            raise SendError(failure, f"{code}: {self._connection.quote(detail)}", delay or 0) from error
        return _check_all_taken(self.signal, reply, self._connection)


def _retry_delays(error: Any) -> Iterator[float]:
    status, info = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin"), error_details_pb2.RetryInfo()
    with suppress(DecodeError):
        for detail in status_pb2.Status.FromString(status or b"").details:
            if detail.Unpack(info):
                yield info.retry_delay.ToTimedelta().total_seconds()


def _check_all_taken(signal: str, reply: bytes, connection: Connection) -> str | None:
    """A reason with nothing rejected is a warning."""
    try:
        if signal == "traces":
            spans = ExportTraceServiceResponse.FromString(reply).partial_success
            rejected, reason = spans.rejected_spans, spans.error_message
        else:
            points = ExportMetricsServiceResponse.FromString(reply).partial_success
            rejected, reason = points.rejected_data_points, points.error_message
    except DecodeError:
        return None
    if rejected:
        raise SendError("partly taken", f"{rejected} rejected: {connection.quote(reason) or 'no reason given'}")
    return connection.quote(reason) or None
