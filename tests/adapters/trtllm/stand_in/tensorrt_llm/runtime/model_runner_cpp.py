class ModelRunnerCpp:
    @classmethod
    def from_dir(cls, engine_dir, *, lora_dir=None, rank=0):
        return cls()
