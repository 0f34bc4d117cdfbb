"""The calls that go past PyTorch's dispatcher: compiled kernels, Triton and kernel libraries."""
