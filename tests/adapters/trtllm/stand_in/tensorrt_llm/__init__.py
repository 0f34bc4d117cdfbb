"""A STAND-IN for TensorRT-LLM, which cannot be installed without NVIDIA's index.

It has the real module paths, signatures and order of calls, and runs on the emulated GPU. Its graphs, compiled helpers
and FlashInfer's norms are real. It is 1.2 on the torch which that release pins, and a later release on any other.
"""

import torch

OLD = torch.__version__.startswith("2.9.")
__version__ = "1.2.1+stand.in" if OLD else "1.4.0+stand.in"
