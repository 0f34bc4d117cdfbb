import torch

from tensorrt_llm import OLD


class CUDAGraphRunner:
    def __init__(self, config):
        self.supported_batch_sizes = config.batch_sizes if config else []
        self.graphs, self._static = (
            {},
            {name: torch.zeros(64, dtype=torch.int32) for name in ("input_ids", "position_ids")},
        )

    def padded_size(self, batch):
        """None for a batch that runs eagerly."""
        sizes = (size for size in self.supported_batch_sizes if size >= len(batch.generation_requests))
        return None if batch.context_requests else next(sizes, None)

    def capture(self, key, forward_fn, initial_inputs, enable_spec_decode=False, postprocess_fn=None):
        static = {name: tensor[: len(initial_inputs[name])] for name, tensor in self._static.items()}
        for _ in range(2 if OLD else 1):
            forward_fn(initial_inputs | static)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.graphs[key] = graph, forward_fn(initial_inputs | static)

    def replay(self, key, current_inputs):
        for name, tensor in self._static.items():
            tensor[: len(current_inputs[name])].copy_(current_inputs[name])
        graph, output = self.graphs[key]
        graph.replay()
        return output
