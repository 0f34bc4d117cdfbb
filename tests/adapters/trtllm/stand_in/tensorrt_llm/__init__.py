"""A STAND-IN for TensorRT-LLM, which cannot be installed without NVIDIA's index and a GPU.

It has the real module paths, signatures and order of calls, and runs a small PyTorch model on the CPU.
TLLM_STAND_IN_ERA picks the signatures: `old` (1.2) or `new` (1.3 and later).
"""

import os

OLD = os.environ.get("TLLM_STAND_IN_ERA", "new") == "old"
__version__ = "1.2.1+stand.in" if OLD else "1.4.0+stand.in"
