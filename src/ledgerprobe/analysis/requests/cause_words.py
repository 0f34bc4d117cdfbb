"""Turns a request's account into results, with the evidence for each cause in words."""

from collections.abc import Callable

from ledgerprobe.analysis.requests.causes import Account, Part
from ledgerprobe.analysis.requests.serving import Serving
from ledgerprobe.analysis.results.requests import CauseKind, OtherPrompt, RequestCause
from ledgerprobe.store.records.request import Request

_PROMPTS_NAMED = 5
_COMPILES_NAMED = 3


def causes_in(
    account: Account, request: Request, serving: Serving, public_id: Callable[[str], str]
) -> list[RequestCause]:
    causes = []
    for kind, part in sorted(account.parts.items(), key=lambda item: -item[1].time_ns):
        longest = sorted(part.prompt_ns, key=part.prompt_ns.__getitem__, reverse=True)[:_PROMPTS_NAMED]
        prompts = [
            OtherPrompt(public_id(name), part.prompt_tokens[name], round(part.prompt_ns[name])) for name in longest
        ]
        detail = _detail(kind, part, account, request) + _step_notes(kind, part, account, serving)
        basis = "estimated" if part.is_estimated else "measured"
        causes.append(RequestCause(kind, round(part.time_ns), basis, detail, prompts))  # type: ignore[arg-type]
    if request.arrived_ns is None:
        causes.append(RequestCause("queue", None, "measured", "the engine does not say when it arrived"))
    return causes


def _detail(kind: CauseKind, part: Part, account: Account, request: Request) -> str:
    steps = _counted(len(part.steps), "step")
    match kind:
        case "queue":
            return "it ended before it was admitted" if request.admitted_ns is None else "before it was admitted"
        case "prefill":
            return (
                f"{_counted(request.prompt_tokens - (request.cached_tokens or 0), 'token')} of its prompt, over {steps}"
            )
        case "decode" | "eager":
            return (
                steps if kind == "decode" else f"{steps} had no CUDA graph; this is beyond what one with a graph takes"
            )
        case "other_prompts":
            named = f"{_counted(part.prompt_tokens.total(), 'token')} of {_counted(len(part.prompt_ns), 'prompt')}, in "
            return f"{named if part.prompt_ns else 'in '}{steps}"
        case "preemption":
            again = sum(piece.tokens for piece in request.pieces if piece.noted_ns >= request.preemptions[0].start_ns)
            return f"set aside {_counted(len(request.preemptions), 'time')}, after which {again:,} tokens ran as prompt"
        case "compile":
            longest = sorted(account.compiles, key=lambda late: -late.wall_ns)
            names = list(dict.fromkeys(late.function or "unnamed" for late in longest))
            more = f", and {len(names) - _COMPILES_NAMED} more" if len(names) > _COMPILES_NAMED else ""
            return ", ".join(names[:_COMPILES_NAMED]) + more
        case "probe":
            return f"it observed {steps}; this is beyond what such steps usually take"
        case "stall":
            return f"{steps} took far longer than usual, for no cause that the probe saw"
        case "host":
            return "between steps: the scheduler, and handing over tokens"
        case "unknown":
            return "its steps are too old to be held one by one, outside the window, or not yet written"


def _step_notes(kind: CauseKind, part: Part, account: Account, serving: Serving) -> str:
    """What else slowed these steps, by an amount that no comparable step gives."""
    if kind in ("eager", "probe", "stall"):
        return ""

    # Of a step with prompts, decoding is given only what it usually takes.
    steps = {at for at in part.steps if kind != "decode" or serving.steps[at].batch.phase == "decode"}

    def apart_from(other: CauseKind) -> set[int]:
        return steps - account.parts[other].steps if other in account.parts else steps

    eager = sum(serving.steps[at].in_graphs is False for at in apart_from("eager"))
    observed = sum(serving.steps[at].was_observed for at in apart_from("probe"))
    notes = f"; {eager:,} eager" if eager else ""
    return notes + (f"; {observed:,} slowed by the probe" if observed else "")


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
