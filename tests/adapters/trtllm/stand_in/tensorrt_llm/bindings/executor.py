class Executor:
    """C++ in the real one, so Python sees nothing of its steps."""

    def generate(self, requests):
        pass

    def shutdown(self):
        pass
