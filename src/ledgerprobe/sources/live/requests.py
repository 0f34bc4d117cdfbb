"""A live rank's requests."""

import math
from functools import partial

from ledgerprobe.ledger.requests import KeptRequests, Requests, WholeSteps
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.request_log import RequestLog


def request_log_of(log: RankLog) -> RequestLog | None:
    return RequestLog(log.directory, log.scheduler, log.worker.started_ns) if log.scheduler else None


def requests_of(log: RankLog) -> Requests | None:
    noted = request_log_of(log)
    return Requests(partial(_read, noted, log)) if noted and noted.exists() else None


def _read(noted: RequestLog, log: RankLog) -> KeptRequests:
    window_ns = log.window_ns
    by_number = {request.number: request for request in noted.new_requests()}
    requests = around = sorted(by_number.values(), key=lambda request: request.start_ns)
    finished = sum(request.finished_ns is not None for request in requests)
    left_out: int | None = max(noted.finished - finished, 0)
    whole_since_ns = noted.whole_since_ns if left_out else None
    if window_ns:  # A request goes by its start, as a step does, so that windows which meet add up.
        around = [request for request in requests if request.start_ns < window_ns[1]]
        requests = [request for request in around if window_ns[0] <= request.start_ns]
        left_out = 0 if whole_since_ns is None or whole_since_ns < window_ns[0] else None
    warnings = list(noted.warnings)
    if noted.damaged_records:
        warnings.append(f"damaged records were skipped ({noted.damaged_records}), so requests may be missing")
    intervals = log.history.intervals if log.history else []
    edges = (intervals[-1].latest_ns if intervals else 0, window_ns[0] if window_ns else 0, whole_since_ns or 0)
    whole_steps = WholeSteps(round(max(edges)), log.closed and (window_ns is None or window_ns[1] == math.inf))
    return KeptRequests(requests, around, left_out, whole_since_ns, whole_steps, warnings)
