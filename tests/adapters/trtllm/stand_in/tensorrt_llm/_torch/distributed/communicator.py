from tensorrt_llm.bindings.kernels import launch


class PPCommNCCL:
    def send(self, tensor, dest=None):
        launch("ncclDevKernel_SendRecv")

    def recv(self, tensor, src=None):
        launch("ncclDevKernel_SendRecv")
