"""Finds the forward passes in a sequence of kernels, and the encoder that may open one."""

import re
from itertools import pairwise, takewhile
from typing import NamedTuple

from ledgerprobe.sources.trace.placing.kernel_sequence import FEED_FORWARD, PRODUCTS, KernelSequence
from ledgerprobe.sources.trace.placing.strays import set_strays_aside

_LAYER_NORM = re.compile("layer_?norm", re.IGNORECASE)
_FEWEST_ENCODER_BLOCKS = 2  # one odd layer is more likely to have lost a kernel


class MixerRun(NamedTuple):
    """One layer's run of attention or recurrent kernels."""

    start: int
    end: int


class Forward(NamedTuple):
    start: int
    decoder_start: int  # later than `start` where an encoder runs first
    end: int
    mixers: list[MixerRun]  # the decoder's
    encoder_mixers: list[MixerRun]


def find_forwards(sequence: KernelSequence) -> list[Forward]:
    """They cover the whole sequence, unless it has no layer."""
    set_strays_aside(sequence)
    mixers = _mixers(sequence)
    if not mixers:
        return []
    found: list[Forward] = []  # Their ends are found last.
    for start, sampled_together in _between_samplers(sequence, mixers):
        blocks = _encoder_blocks(sequence, sampled_together)
        first, *rest = sampled_together[blocks:]
        decoder_start = _end_of_encoder(sequence, sampled_together[blocks - 1].end, first.start) if blocks else start
        found.append(Forward(start, decoder_start, 0, [first], sampled_together[:blocks]))
        for before, mixer in pairwise([first, *rest]):
            if embedding := _new_embedding(sequence, before.end, mixer.start):
                found.append(Forward(embedding, embedding, 0, [], []))
            found[-1].mixers.append(mixer)
    ends = [*(forward.start for forward in found[1:]), len(sequence)]
    return [forward._replace(end=end) for forward, end in zip(found, ends, strict=True)]


def _mixers(sequence: KernelSequence) -> list[MixerRun]:
    if sequence.has_attention_kernels:
        anchors = [at for at in range(len(sequence)) if sequence.is_mixer(at)]
    else:
        anchors = [at for at, terms in enumerate(sequence.terms) if "softmax" in terms]
    runs: list[MixerRun] = []
    for at in anchors:
        if runs and not _is_another_layer(sequence, runs[-1], at):
            runs[-1] = MixerRun(runs[-1].start, at + 1)
        elif runs or sequence.has_attention_kernels or sequence.has(PRODUCTS, 0, at):
            runs.append(MixerRun(at, at + 1))
    return runs


def _is_another_layer(sequence: KernelSequence, run: MixerRun, at: int) -> bool:
    """Latent attention has one product inside its run. Layers whose products no rule knows are still told apart."""
    if at == run.end:
        return False
    if len(sequence.products(run.end, at, PRODUCTS)) >= 2:
        return True
    unknown = sum(map(sequence.is_unknown, range(run.end, at)))
    norms = sum("norm" in sequence.terms[each] - sequence.terms[each - 1] for each in range(run.end, at))
    if norms >= 2 and sequence.has_attention_kernels:
        return True
    return unknown >= 3 and any(kernel.name == sequence.kernels[at].name for kernel in sequence.kernels[slice(*run)])


def _between_samplers(sequence: KernelSequence, mixers: list[MixerRun]) -> list[tuple[int, list[MixerRun]]]:
    groups = [(0, mixers[:1])]
    for before, mixer in pairwise(mixers):
        if (sampled := sequence.last({"sampler"}, before.end, mixer.start)) is not None:
            # An encoder runs before the embedding, so a product shows that the next pass has begun too.
            limit = sequence.first({"gemm"}, sampled, mixer.start) or mixer.start
            groups.append((sequence.first({"input_prep", "embedding"}, sampled, limit) or sampled + 1, []))
        groups[-1][1].append(mixer)
    return groups


def _new_embedding(sequence: KernelSequence, start: int, end: int) -> int | None:
    """A layer may gather too: its position bias, or the embedding again in place of a stored residual."""
    if not sequence.has({"embedding"}, start, end):
        return None
    final_norm = sequence.first({"norm"}, sequence.last(FEED_FORWARD, start, end) or start, end)
    embedding = final_norm and sequence.first({"embedding"}, final_norm + 1, end)
    return embedding if embedding and sequence.has({"norm"}, embedding, end) else None


def _encoder_blocks(sequence: KernelSequence, mixers: list[MixerRun]) -> int:
    """An encoder writes no cache. Where the decoder shows no write either, LayerNorm in front of it gives one away."""
    if any(caches := [sequence.has({"kv_write", "linear_attention"}, *mixer) for mixer in mixers]):
        blocks = caches.index(True)
    else:
        gaps = (sequence.kernels[before.end : mixer.start] for before, mixer in pairwise(mixers))
        with_layer_norm = [any(_LAYER_NORM.search(kernel.name) for kernel in gap) for gap in gaps]
        blocks = len(list(takewhile(bool, with_layer_norm)))
        if blocks == len(with_layer_norm) or any(with_layer_norm[blocks:]):
            return 0
    return blocks if blocks >= _FEWEST_ENCODER_BLOCKS else 0


def _end_of_encoder(sequence: KernelSequence, start: int, first_mixer: int) -> int:
    """After its last block comes the projector, and then the decoder's embedding or first norm."""
    start = sequence.last(FEED_FORWARD, start, first_mixer) or start
    norm = sequence.last({"norm"}, start, sequence.last({"gemm"}, start, first_mixer) or first_mixer)
    opening = first_mixer if norm is None else sequence.start_of_norm(norm, start)
    projected = sequence.last({"gemm"}, start, opening) or start
    return sequence.first({"embedding"}, projected, opening) or opening
