"""The calls by which an adapter tells of requests, where the scheduler runs in the worker's own process."""

from ledgerprobe.probe.request_notes import RequestNotes
from ledgerprobe.probe.step_calls import StepCalls
from ledgerprobe.store.request_files import scheduler_name


class RequestCalls(StepCalls):
    """`RequestNotes` describes each call."""

    _started_ns: int  # the origin, since the epoch
    _notes: RequestNotes | None = None  # until a request is noted

    def note_prompt(
        self, request_id: str | int, prompt_tokens: int, cached: int, tokens: int, waited_ns: int | None = None
    ) -> None:
        notes = self._request_notes()
        if notes:
            if self._in_step:
                notes.begin_batch(self._runs.sizes[0], self._start_ns)
            else:
                notes.begin_batch(0)
            notes.note_prompt(request_id, prompt_tokens, cached, tokens, waited_ns)

    def note_first_token(self, request_id: str | int) -> None:
        if self._notes:
            self._notes.note_first_token(request_id)

    def note_preemption(self, request_id: str | int) -> None:
        if self._notes:
            self._notes.note_preemption(request_id)

    def note_finish(self, request_id: str | int, output_tokens: int | None, aborted: bool | None = False) -> bool:
        return bool(self._notes and self._notes.note_finish(request_id, output_tokens, aborted))

    def note_unserved(self, request_id: str | int, prompt_tokens: int, waited_ns: int | None = None) -> None:
        notes = self._request_notes()
        if notes:
            notes.note_unserved(request_id, prompt_tokens, waited_ns)

    def take_requests_from(self, scheduler: str) -> None:
        """This rank's requests are those that `RequestNotes.from_environment(scheduler)` notes, in any process."""
        self.record("scheduler", scheduler_name(str(scheduler)))

    def _request_notes(self) -> RequestNotes | None:
        """None during warm-up, whose requests are made up."""
        if not self.active or self._runs.starting_up:
            return None
        if self._notes is None:
            self._safely(self._start_notes)
        return self._notes

    def _start_notes(self) -> None:
        stream = self._writer.path
        self._notes = RequestNotes(stream.parent, stream.name, self._started_ns, self._origin_ns)
        self.take_requests_from(stream.name)
