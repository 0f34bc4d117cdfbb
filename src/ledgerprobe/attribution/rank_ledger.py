"""Programs times counts: the ledger of one rank, or of one of its steps."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction

from ledgerprobe.attribution.costs import Cost, Experts, PlacedProgram, Rates
from ledgerprobe.attribution.flops import experts_touched
from ledgerprobe.attribution.model_index import ModelIndex
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry, Figures
from ledgerprobe.ledger.fit import Span, sample_weights
from ledgerprobe.ledger.program import Key, Observation
from ledgerprobe.ledger.step import Phase, Step, Tally
from ledgerprobe.store.reader import RankLog

_SPARE_SAMPLES = 6  # beyond those that fix a fit, the latest few check it


class RankLedger:
    """Follows its log, so it can be kept while a live run grows."""

    def __init__(self, log: RankLog) -> None:
        self.log = log
        self._model = log.model
        self.model = ModelIndex(log.model)
        self._placed: dict[tuple[int, str], PlacedProgram] = {}

    def entries(self) -> list[Entry]:
        return [
            entry
            for (phase, key, observation), tally in self.log.passes.items()
            for entry in self.entries_of(phase, self.log.keys[key], tally, observation)
        ]

    def step_entries(self, step: Step) -> list[Entry]:
        entries: list[Entry] = []
        for segment in step.full_passes():
            if key := self.log.keys.get(segment.key):
                tally = Tally()
                tally.add(step, segment.size)
                entries += self.entries_of(step.phase, key, tally, self.log.observation_of(segment))
        return entries

    def entries_of(self, phase: Phase, key: Key, tally: Tally, observation: int | None = None) -> Iterator[Entry]:
        """What the passes in `tally` launched: as observed, or else as the key's observations predict."""
        if observation is None:
            samples, sure_of_program = self._samples(key, tally)
        else:
            samples, sure_of_program = [self.log.observations[observation]], True
        if not samples:
            unknown = Figures(partial={"kernels", "host_launches", *BYTE_COLUMNS, "flops"})
            yield Entry(self.log.rank, phase, key.segment, None, ("other",), f"unobserved {key.segment}", 0, unknown)
            return

        program = self.placed(samples[0])
        fit = _Fit(samples, tally)
        # Seen at one token count alone, a forward is best taken to grow in proportion.
        seen_tokens = {sample.tokens for sample in samples}
        growth = Fraction(tally.padded_tokens, tally.count * max(*seen_tokens, 1))
        grows = key.segment == "forward" and len(seen_tokens) == 1 and growth != 1
        for index, costs in enumerate(zip(*map(program.costs, samples), strict=True)):
            cost, exact = fit.predict(costs)
            if grows:
                flops = cost.flops and round(cost.flops * growth)
                cost = cost._replace(activation_bytes=round(cost.activation_bytes * growth), flops=flops)
            figures = _figures(cost, exact, sure_of_program, program.rates[index], tally, key)
            layer, terms = program.places[index]
            name, position = program.launches[index].name, program.positions[index]
            yield Entry(self.log.rank, phase, key.segment, layer, terms, name, position, figures)

    def placed(self, observation: Observation) -> PlacedProgram:
        if self._model is not self.log.model:
            self._model, self.model, self._placed = self.log.model, ModelIndex(self.log.model), {}
        identity = (observation.program, segment := self.log.keys[observation.key].segment)
        if identity not in self._placed:
            program = self.log.programs[observation.program]
            self._placed[identity] = PlacedProgram(program, segment, observation, self.model)
        return self._placed[identity]

    def _samples(self, key: Key, tally: Tally) -> tuple[list[Observation], bool]:
        """Observations of one program to fit on, and whether the key is known always to run that program."""
        keys = self.log.keys
        alike = [
            observation
            for observation in self.log.observations.values()
            if keys[observation.key].segment == key.segment and len(observation.size) == len(tally.size)
        ]
        own = [observation for observation in alike if observation.key == key.id]
        similar = [o for o in alike if keys[o.key].one_token == key.one_token] or alike
        stand_ins = own or [o for o in similar if keys[o.key].variant == key.variant] or similar
        if not stand_ins:
            return [], False
        programs = Counter(observation.program for observation in stand_ins)
        program = programs.most_common(1)[0][0]
        samples = [observation for observation in stand_ins if observation.program == program]
        if key.segment != "sampler" and not _span_of(samples).covers(tally.size, tally.count):
            samples += [o for o in alike if o.program == program and o not in samples]
        span = Span()
        fixing = [sample for sample in samples if span.add(sample.size)]
        spare = {(o.size, o.extents): o for o in samples if o not in fixing}
        return fixing + list(spare.values())[-_SPARE_SAMPLES:], bool(own) and len(programs) == 1


def _span_of(samples: Sequence[Observation]) -> Span:
    span = Span()
    for sample in samples:
        span.add(sample.size)
    return span


class _Fit:
    """Whole-number weights over one denominator, as fractions are slow across thousands of launches."""

    def __init__(self, samples: Sequence[Observation], tally: Tally) -> None:
        sizes = [sample.size for sample in samples]
        self._covered = _span_of(samples).covers(tally.size, tally.count)
        self._target = _scaled(sample_weights(sizes, tally.size, tally.count))
        self._checks = [_scaled(sample_weights(sizes, size, 1)) for size in sizes]
        self._known: dict[tuple[int, ...], tuple[int, bool]] = {}

    def predict(self, costs: Sequence[Cost]) -> tuple[Cost, list[bool]]:
        """The summed cost, and for each byte column whether it is exact."""
        *byte_columns, flops = zip(*costs, strict=True)
        (weight, activation, kv), exact = zip(*map(self._column, byte_columns), strict=True)
        return Cost(weight, activation, kv, None if None in flops else self._column(flops)[0]), list(exact)

    def _column(self, values: tuple[int, ...]) -> tuple[int, bool]:
        if values not in self._known:
            weights, denominator = self._target
            total = Fraction(sum(w * v for w, v in zip(weights, values, strict=True)), denominator)
            affine = all(
                sum(w * v for w, v in zip(check, values, strict=True)) == value * scale
                for (check, scale), value in zip(self._checks, values, strict=True)
            )
            self._known[values] = (max(round(total), 0), affine and (self._covered or not any(values)))
        return self._known[values]


def _scaled(weights: list[Fraction]) -> tuple[list[int], int]:
    denominator = math.lcm(*(weight.denominator for weight in weights))
    return [int(weight * denominator) for weight in weights], denominator


def _figures(cost: Cost, exact: list[bool], sure_of_program: bool, rates: Rates, tally: Tally, key: Key) -> Figures:
    kv_bytes = (
        cost.kv_bytes
        + rates.bytes_per_context_token * tally.context_tokens[rates.window]
        + rates.bytes_per_token * tally.tokens
        + rates.bytes_per_request * tally.requests
    )
    figures = Figures(
        values={
            "kernels": tally.count,
            "graph_kernels": 0,
            "host_launches": tally.count,
            "copies": 0,
            "weight_bytes": cost.weight_bytes,
            "activation_bytes": cost.activation_bytes,
            "kv_bytes": kv_bytes,
        },
        basis={
            "kernels": "operators" if sure_of_program else "estimated",
            **{
                c: "operands" if e and sure_of_program else "estimated"
                for c, e in zip(BYTE_COLUMNS, exact, strict=True)
            },
        },
    )
    if cost.flops is not None:
        real = cost.flops * tally.tokens // tally.padded_tokens if key.segment == "forward" else cost.flops
        figures.values["flops"] = real + rates.flops_per_pair * tally.context_pairs[rates.window]
    if rates.experts:
        fewest, likely, most = _expert_bytes(rates.experts, tally)
        figures.values["weight_bytes"] += likely
        figures.weight_spread = (likely - fewest, most - likely)
        if fewest != most:
            figures.basis["weight_bytes"] = "estimated"
    return figures


def _expert_bytes(experts: Experts, tally: Tally) -> list[int]:
    """The least, the expected and the most."""
    by_size = [
        [
            steps * round(experts.bytes_each * count)
            for count in experts_touched(experts.total, experts.per_token, tokens)
        ]
        for tokens, steps in tally.by_tokens.items()
    ]
    return list(map(sum, zip(*by_size, strict=True)))
