"""What a verdict calls its term: the norm and the activation go by the function that the model has."""

import re
from collections import Counter

from ledgerprobe.analysis.findings.phase_view import PhaseView

UNCOMMON = ("LayerNorm", "GELU", "ReLU")  # the engines' kernels for RMSNorm and SwiGLU are no remedy for these
# The first match wins. PyTorch's LayerNorm kernel does RMSNorm if its last template argument is true, Mamba's is a
# gated RMSNorm, and TensorRT's generated LayerNorm subtracts the mean.
FUNCTIONS = {
    "norm": [
        (r"rms_?norm|layer_norm_kernel<[^>]*(true|\(bool\)1)>|layer_norm_fwd", "RMSNorm"),
        (r"layer_?norm|RowwiseMoments|var_mean|Mea\w*Sub", "LayerNorm"),
        (r"rsqrt|Mea\w*Sqr", "RMSNorm"),
    ],
    "activation": [(r"silu|swiglu|swish", "SwiGLU"), (r"gelu|geglu|tanh", "GELU"), (r"relu", "ReLU")],
}


def function_title(term: str, launches: Counter[str], view: PhaseView) -> str:
    """By most of the launches' names, else by what is known of the model, else by the term alone."""
    if view.rank.launch_unit == "predicted launches":  # These bear their modules' names, such as post_layernorm.
        launches = Counter()
    for names in (launches, _named_by_model(term, view)):
        votes: Counter[str] = Counter()
        for name, count in names.items():
            matching = (title for pattern, title in FUNCTIONS[term] if re.search(pattern, name[:2000], re.IGNORECASE))
            votes[next(matching, "")] += count
        if titles := [title for title, _ in votes.most_common() if title]:
            return titles[0]
    return term


def _named_by_model(term: str, view: PhaseView) -> Counter[str]:
    traits = view.rank.traits
    if term == "norm":
        return traits.norm_names
    return Counter([traits.activation_name] if traits.activation_name else [])
