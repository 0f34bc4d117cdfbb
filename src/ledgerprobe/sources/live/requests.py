"""A live rank's requests."""

from functools import partial

from ledgerprobe.ledger.requests import KeptRequests, Requests
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.request_log import RequestLog


def request_log_of(log: RankLog) -> RequestLog | None:
    return RequestLog(log.directory, log.scheduler, log.worker.started_ns) if log.scheduler else None


def requests_of(log: RankLog) -> Requests | None:
    noted = request_log_of(log)
    return Requests(partial(_read, noted, log.window_ns)) if noted and noted.exists() else None


def _read(noted: RequestLog, window_ns: tuple[float, float] | None) -> KeptRequests:
    by_number = {request.number: request for request in noted.new_requests()}
    requests = sorted(by_number.values(), key=lambda request: request.start_ns)
    finished = sum(request.finished_ns is not None for request in requests)
    left_out: int | None = max(noted.finished - finished, 0)
    whole_since_ns = noted.whole_since_ns if left_out else None
    if window_ns:  # A request goes by its start, as a step does, so that windows which meet add up.
        requests = [request for request in requests if window_ns[0] <= request.start_ns < window_ns[1]]
        left_out = 0 if whole_since_ns is None or whole_since_ns < window_ns[0] else None
    warnings = list(noted.warnings)
    if noted.damaged_records:
        warnings.append(f"damaged records were skipped ({noted.damaged_records}), so requests may be missing")
    return KeptRequests(requests, left_out, whole_since_ns, warnings)
