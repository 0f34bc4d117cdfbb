"""What needs a CUDA device: graphs and their nodes, device time and NVTX ranges."""
