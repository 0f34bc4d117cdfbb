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
from http.client import HTTPException
from pathlib import Path
from typing import Any, Literal, Protocol
from urllib.error import HTTPError, URLError
from urllib.parse import SplitResult
from urllib.request import HTTPRedirectHandler, HTTPSHandler, ProxyHandler, Request, build_opener

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from ledgerprobe import __version__

# Waiting helps a `busy` collector. A `misconfigured` one takes no request at all, and `refused` is about this one.
Failure = Literal["busy", "misconfigured", "refused"]
_USER_AGENT = f"ledgerprobe/{__version__}"
_PROTOBUF = "application/x-protobuf"
_LONGEST_REPLY, _LONGEST_CAUSE = 2**16, 200
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")  # out of any proxy's reach
_GRPC_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}
_GRPC_BUSY = {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}
_GRPC_MISCONFIGURED = {"UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED", "NOT_FOUND"}
_HTTP_BUSY = {408, 429, 502, 503, 504}
_HTTP_MISCONFIGURED = {*range(300, 400), 401, 403, 404, 405, 407, 415, 501}


class SendError(Exception):
    def __init__(self, failure: Failure, cause: str, retry_after: float = 0) -> None:
        super().__init__(" ".join(cause.split())[:_LONGEST_CAUSE])
        self.failure = failure
        self.retry_after = retry_after


@dataclass(frozen=True)
class Connection:
    headers: dict[str, str]
    timeout_seconds: float
    gzip: bool
    certificate: Path | None
    client_certificate: Path | None
    client_key: Path | None

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.certificate)
        if self.client_certificate:
            # With no password given, an encrypted key would prompt on the engine's terminal.
            context.load_cert_chain(self.client_certificate, self.client_key, password="")
        return context


class Destination(Protocol):
    label: str  # its address, with no secret

    def send(self, request: bytes) -> None:
        """Raises SendError unless the collector took all of it. An empty request is a valid one."""


class _NoRedirects(HTTPRedirectHandler):
    """Following one would turn the POST into a GET, and a login page would pass for success."""

    def redirect_request(self, *_arguments: Any) -> None:
        return None


class HttpDestination:
    def __init__(self, signal: str, address: SplitResult, connection: Connection) -> None:
        self.label = address._replace(query="").geturl()
        self._signal, self._url, self._connection = signal, address.geturl(), connection
        secure = [HTTPSHandler(context=connection.tls_context())] if address.scheme == "https" else []
        proxies = ProxyHandler({} if _LOOPBACK.fullmatch(address.netloc) else None)
        self._opener = build_opener(_NoRedirects, proxies, *secure)
        self._headers = {"user-agent": _USER_AGENT, **connection.headers, "content-type": _PROTOBUF}
        if connection.gzip:
            self._headers["content-encoding"] = "gzip"

    def send(self, request: bytes) -> None:
        body = gzip.compress(request, compresslevel=1) if self._connection.gzip else request
        post = Request(self._url, body, self._headers, method="POST")
        try:
            with self._opener.open(post, timeout=self._connection.timeout_seconds) as response:
                reply, content_type = response.read(_LONGEST_REPLY), response.headers.get_content_type()
        except HTTPError as error:
            with error:
                raise _http_failure(error) from error
        except (OSError, HTTPException) as error:
            reason = error.reason if isinstance(error, URLError) else error
            failure: Failure = "misconfigured" if isinstance(reason, ssl.SSLCertVerificationError) else "busy"
            if isinstance(reason, HTTPException) and not isinstance(reason, OSError):
                reason = "the answer was not HTTP; for gRPC, use grpc://"
            raise SendError(failure, getattr(reason, "strerror", None) or str(reason)) from error
        if content_type == "text/html":
            raise SendError("misconfigured", "the answer was a web page, so this is not an OTLP endpoint")
        if content_type == _PROTOBUF:
            _check_all_taken(self._signal, reply)


def _http_failure(error: HTTPError) -> SendError:
    detail = ""
    with suppress(OSError, HTTPException, DecodeError):
        body, content_type = error.read(_LONGEST_REPLY), error.headers.get_content_type()
        if content_type == _PROTOBUF:
            detail = status_pb2.Status.FromString(body).message
        elif content_type != "text/html":
            detail = body.decode(errors="replace")
    code = error.code
    failure: Failure = "busy" if code in _HTTP_BUSY else "misconfigured" if code in _HTTP_MISCONFIGURED else "refused"
    cause = f"HTTP {code} {error.reason}" + f": {detail}" * bool(detail.strip())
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
        self._signal, self._connection = signal, connection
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

    def send(self, request: bytes) -> None:
        import grpc

        export = self._channel.unary_unary(_GRPC_METHODS[self._signal])
        try:
            reply = export(request, self._connection.timeout_seconds, tuple(self._connection.headers.items()))
        except grpc.RpcError as error:
            code, delay = error.code().name, next(_retry_delays(error), None)
            busy = code in _GRPC_BUSY or (code == "RESOURCE_EXHAUSTED" and "larger than" not in str(error.details()))
            failure: Failure = "busy" if busy else "misconfigured" if code in _GRPC_MISCONFIGURED else "refused"
            raise SendError(failure, f"{code}: {error.details()}", delay or 0) from error
        _check_all_taken(self._signal, reply)


def _retry_delays(error: Any) -> Iterator[float]:
    status, info = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin"), error_details_pb2.RetryInfo()
    with suppress(DecodeError):
        for detail in status_pb2.Status.FromString(status or b"").details:
            if detail.Unpack(info):
                yield info.retry_delay.ToTimedelta().total_seconds()


def _check_all_taken(signal: str, reply: bytes) -> None:
    try:
        if signal == "traces":
            spans = ExportTraceServiceResponse.FromString(reply).partial_success
            rejected, reason = spans.rejected_spans, spans.error_message
        else:
            points = ExportMetricsServiceResponse.FromString(reply).partial_success
            rejected, reason = points.rejected_data_points, points.error_message
    except DecodeError:
        return
    if rejected:
        raise SendError("refused", f"{rejected} rejected: {reason or 'no reason given'}")
