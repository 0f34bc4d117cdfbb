from types import SimpleNamespace

from tensorrt_llm.bindings.kernels import mark


class ScheduledEncoderExecutor:
    def __init__(self, runner, *, llm_args, mapping, dist):
        self._runner = runner
        runner.forward([8])

    def generate(self, requests):
        for request in requests:
            mark("step", "prompt")
            prompts = (SimpleNamespace(num_input_tokens=length) for length in request["prompts"])
            self._run([SimpleNamespace(request=prompt, child_req_ids=None) for prompt in prompts])

    def _run(self, items):
        self._runner.forward([item.request.num_input_tokens for item in items])

    def shutdown(self):
        del self._runner
