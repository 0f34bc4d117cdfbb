"""Streams the events of a Chrome trace, a few megabytes at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from ledgerprobe.errors import InputError
from ledgerprobe.importers.source import Source

LARGEST_EVENT_BYTES = 16 << 20
_EVENTS_BEGIN = re.compile(rb'"traceEvents"\s*:\s*\[|\A\s*\[')
_BETWEEN_EVENTS = re.compile(rb"\}\s*,\s*\{")
_CUTS_TRIED = 20


class Event(msgspec.Struct, gc=False):
    cat: Any = None
    name: Any = ""
    ph: Any = None
    pid: Any = None
    tid: Any = None
    ts: Any = None
    dur: Any = None
    args: msgspec.Raw = msgspec.Raw(b"{}")  # most events' arguments are never needed


class _Document(msgspec.Struct, rename="camel"):
    trace_events: list[Event] = []
    device_properties: Any = None
    distributed_info: Any = None
    base_time_nanoseconds: Any = None


class TraceJson:
    """A piece that starts at an event and parses as a list must also end at one, so cuts can be guessed."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.header: dict[str, Any] = {}
        self.cut_off = False

    def events(self) -> Iterator[list[Event]]:
        try:
            yield from self._pieces()
        except RecursionError:
            raise InputError(f"{self._source.path}: is nested deeper than the limit of about 1,000 levels") from None

    def _pieces(self) -> Iterator[list[Event]]:
        chunks, pending = self._source.chunks(), b""
        for chunk in chunks:
            pending = (pending + chunk).removeprefix(b"\xef\xbb\xbf")
            if (begin := _EVENTS_BEGIN.search(pending)) or len(pending) > LARGEST_EVENT_BYTES:
                break
        if not pending or not begin:
            raise InputError(f"{self._source.path}: is JSON, but not a profiler trace (it has no traceEvents)")
        self._keep_header(_parse(pending[: begin.end()] + b"]}"))
        pending, found_any = pending[begin.end() :], False

        for chunk in chunks:
            events, pending = _whole_events(pending)
            found_any |= bool(events)
            yield events
            if len(pending) > LARGEST_EVENT_BYTES:
                if not found_any:
                    limit = LARGEST_EVENT_BYTES >> 20
                    raise InputError(f"{self._source.path}: is damaged, or has an event over the limit of {limit} MiB")
                break
            pending += chunk

        opened = b'{"traceEvents":[' + pending
        if rest := _parse(opened) or _parse(opened + b"}"):
            self._keep_header(rest)
            yield rest.trace_events
        else:
            self.cut_off = True
            yield _events_before_damage(pending)

    def _keep_header(self, document: _Document | None) -> None:
        for name in ("device_properties", "distributed_info", "base_time_nanoseconds"):
            if document and getattr(document, name) is not None:
                self.header[name] = getattr(document, name)


def _parse(text: bytes) -> _Document | None:
    if not text.isascii():
        text = text.decode(errors="replace").encode()
    try:
        return msgspec.json.decode(text, type=_Document)
    except msgspec.ValidationError:
        return None
    except msgspec.DecodeError as error:
        if "invalid character" not in str(error) or not re.search(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]", text):
            return None
    return _parse(re.sub(rb"[\x00-\x1f]", b" ", text))  # a name may hold raw control bytes


def _whole_events(pending: bytes) -> tuple[list[Event], bytes]:
    window = 1 << 16
    while True:
        cuts = list(_BETWEEN_EVENTS.finditer(pending, max(len(pending) - window, 0)))
        if cuts or window >= len(pending):
            break
        window *= 8
    for cut in reversed(cuts[-_CUTS_TRIED:]):
        if document := _parse(b'{"traceEvents":[' + pending[: cut.start() + 1] + b"]}"):
            return document.trace_events, pending[cut.end() - 1 :]
    return [], pending


def _events_before_damage(pending: bytes) -> list[Event]:
    text, decoder, end = pending.decode(errors="replace"), json.JSONDecoder(strict=False), 0
    opening = re.compile(r"\s*,?\s*(?=\{)")
    try:
        while gap := opening.match(text, end):
            _, end = decoder.raw_decode(text, gap.end())
    except ValueError:
        pass
    document = _parse(b'{"traceEvents":[' + text[:end].encode() + b"]}")
    return document.trace_events if document else []
