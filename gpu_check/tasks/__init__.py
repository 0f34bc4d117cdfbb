"""The parts of the check that use the GPU. Each runs in a process of its own, and leaves its raw figures."""
