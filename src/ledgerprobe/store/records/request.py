"""What is noted of a request: its id, its lengths and its times. Its text and its tokens are never kept."""

from typing import NamedTuple

LONGEST_ID = 200  # characters. Clients choose ids, so they can be of any length.


class PromptPiece(NamedTuple):
    """The part of a prompt that one step ran. After a preemption the output so far is run again as prompt."""

    noted_ns: int  # when the step began, or when another process scheduled it
    tokens: int
    step_tokens: int  # of the whole step, which tell it from those that were scheduled just before it


class Preemption(NamedTuple):
    start_ns: int
    resumed_ns: int | None  # None if it never ran again


class Request(NamedTuple):
    """None is unknown, or has not happened. A later record with the same number replaces an earlier one."""

    number: int
    id: str
    prompt_tokens: int
    cached_tokens: int | None  # of the prompt, when it was first admitted
    output_tokens: int | None
    arrived_ns: int | None
    admitted_ns: int | None  # None for one that ended while it waited
    first_token_ns: int | None
    finished_ns: int | None
    aborted: bool | None
    pieces: tuple[PromptPiece, ...]
    preemptions: tuple[Preemption, ...]

    @property
    def start_ns(self) -> int:
        """The first moment that is known of it."""
        if self.arrived_ns is not None:
            return self.arrived_ns
        return self.admitted_ns if self.admitted_ns is not None else self.finished_ns or 0

    @property
    def latency_ns(self) -> int | None:
        return None if self.finished_ns is None else self.finished_ns - self.start_ns

    @property
    def queue_ns(self) -> int | None:
        until_ns = self.finished_ns if self.admitted_ns is None else self.admitted_ns
        return None if self.arrived_ns is None or until_ns is None else until_ns - self.arrived_ns

    @property
    def tpot_ns(self) -> int | None:
        """The mean time for each token after the first."""
        if self.finished_ns is None or self.first_token_ns is None or (self.output_tokens or 0) < 2:
            return None
        return (self.finished_ns - self.first_token_ns) // ((self.output_tokens or 0) - 1)

    @property
    def ttft_ns(self) -> int | None:
        return None if self.first_token_ns is None else self.first_token_ns - self.start_ns
