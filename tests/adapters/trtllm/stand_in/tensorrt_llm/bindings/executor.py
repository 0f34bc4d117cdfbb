class Executor:
    """C++ in the real one, so Python sees nothing of its steps."""

    def __init__(self, model_path):
        self.model_path = model_path

    def enqueue_requests(self, requests):
        return requests

    def await_responses(self, requests):
        return [[0] * request["new_tokens"] for request in requests]

    def shutdown(self):
        pass
