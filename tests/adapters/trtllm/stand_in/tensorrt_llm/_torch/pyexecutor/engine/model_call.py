class ModelCaller:
    def __init__(self, model):
        self._model = model

    def __call__(self, *, moe_graph_padding=None, **kwargs):
        return self._model.forward(**kwargs)
