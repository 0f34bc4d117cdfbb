"""How a model is spread over GPUs."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from ledgerprobe.model.architecture import Architecture


class Parallelism(NamedTuple):
    """Of one replica: the ranks that take their steps together."""

    tp: int = 1  # ranks that share each layer's heads and dense products
    ep: int = 1  # ranks among which each layer's experts are dealt out
    pp: int = 1  # stages, each with some of the layers
    groups: int = 1  # of `tp` ranks, each with its own requests and cache, that share the experts

    @staticmethod
    def of(tp: int, ep: int, pp: int) -> "Parallelism":
        """Raises ValueError. Experts that span more ranks than attention does serve several copies of it."""
        if max(tp, ep) % min(tp, ep):
            raise ValueError(f"one of --tp {tp} and --ep {ep} must divide the other")
        return Parallelism(tp, ep, pp, max(ep // tp, 1))

    @property
    def stage_ranks(self) -> int:
        return self.tp * self.groups

    @property
    def ranks(self) -> int:
        return self.stage_ranks * self.pp

    def stages(self, layers: int) -> list[range]:
        """The earlier stages take any layers left over, since the last also has the head."""
        sizes = (layers // self.pp + (stage < layers % self.pp) for stage in range(self.pp))
        return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def spread(shard_of: Callable[[int], Architecture], parallelism: Parallelism) -> Architecture:
    """One rank's part of every layer. `shard_of` gives that under tensor parallelism alone. Raises ValueError."""
    model, ep = shard_of(parallelism.tp), parallelism.ep
    if parallelism.pp > len(model.layers):
        raise ValueError(f"{len(model.layers)} layers do not fill {parallelism.pp} stages")
    if ep == 1:
        return model
    if not model.experts:
        raise ValueError("the model has no experts for --ep to spread")
    if model.experts % ep:
        raise ValueError(f"{model.experts} experts do not divide among {ep} ranks")
    # An expert is split only among the ranks that are left over.
    wider = shard_of(parallelism.stage_ranks // ep)
    layers = tuple(
        (mixer, part._replace(expert_products=wide.expert_products))
        for (mixer, part), (_, wide) in zip(model.layers, wider.layers, strict=True)
    )
    return replace(model, layers=layers, expert_ranks=ep, attention_groups=parallelism.groups)


def check_blocks(model: Architecture, parallelism: Parallelism, of_experts: bool) -> None:
    """Raises ValueError where a rank's part of a quantised product cuts a block of scales, which engines refuse.

    Some engines can cut the blocks of experts, so those are checked only with `of_experts`.
    """
    for mixer, part in set(model.layers):
        shared = [*mixer.products[-1:], *part.dense_products[-1:]] if parallelism.tp > 1 else []
        if of_experts and parallelism.ep < parallelism.stage_ranks:
            shared += part.expert_products[-1:]
        for product in shared:
            if product.precision.weight_bytes < 2 and product.inputs % model.weight_block:
                raise ValueError(
                    f"at --tp {parallelism.tp} a rank has {product.inputs:,} inputs of a product that is quantised "
                    f"in blocks of {model.weight_block}, so an engine would not start"
                )
