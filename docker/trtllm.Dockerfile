# docker build -f docker/trtllm.Dockerfile --build-arg BASE=IMAGE -t trtllm-ledgerprobe .
# IMAGE is NVIDIA's tensorrt-llm/release, at the tag that you serve with.
ARG BASE
FROM ${BASE}

# In a directory of its own, so that none of the engine's packages changes.
RUN --mount=target=/source sh /source/docker/install.sh /source /opt/ledgerprobe /usr/local/bin

# NVIDIA's entry point sets up the environment and starts no server, so it stays. Give the command:
#   docker run --gpus all --ipc host trtllm-ledgerprobe ledgerprobe run -- trtllm-serve MODEL
