"""How much of each layer's parameters the probe saw being read, so that hidden weights show."""

from collections import Counter
from dataclasses import dataclass, field

from ledgerprobe.attribution.live.ledger import RankLedger


@dataclass
class LayerWeights:
    layer: int
    parameter_bytes: int = 0
    seen_bytes: int = 0
    unseen: list[str] = field(default_factory=list)

    @property
    def share(self) -> float:
        return self.seen_bytes / self.parameter_bytes


def weights_seen(ledger: RankLedger) -> list[LayerWeights]:
    """Empty if nothing was observed."""
    seen: Counter[str] = Counter()
    examples = {observation.program: observation for observation in ledger.log.observations.values()}
    for observation in examples.values():
        in_program: Counter[str] = Counter()
        for name, _, size in ledger.placed(observation).tensor_operands():
            in_program[name] += size
        seen |= in_program

    layers: dict[int, LayerWeights] = {}
    for layer, tensor in ledger.model.layer_parameters() if examples else ():
        weights, name = layers.setdefault(layer, LayerWeights(layer)), tensor.names[0]
        weights.parameter_bytes += tensor.bytes
        weights.seen_bytes += min(seen[name], tensor.bytes)
        if seen[name] < tensor.bytes:
            weights.unseen.append(name)
    return [layers[layer] for layer in sorted(layers) if layers[layer].parameter_bytes]
