from tensorrt_llm.bindings.kernels import mark


class EncoderExecutor:
    def __init__(self, model_engine, dist):
        self.model_engine = model_engine

    def generate(self, requests):
        for request in requests:
            mark("step", "prompt")
            self.batch_forward({"seq_lens": request["prompts"]})

    def batch_forward(self, inputs):
        return self.model_engine.encode(inputs["seq_lens"])

    def shutdown(self):
        del self.model_engine
