# As `trtllm-serve --extra_llm_api_options` takes them: graphs for every batch in the atlas.
cuda_graph_config:
  max_batch_size: 256
  enable_padding: true
