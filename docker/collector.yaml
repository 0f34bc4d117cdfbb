receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

# No batching and no queue: a request is answered only once the backend has answered, so its errors reach ledgerprobe,
# which batches and retries by itself, and readings arrive in order. Two losses do not reach it, and show only in
# `docker compose logs`: a backend's partial success, and a trace that Tempo drops for its size after answering.
exporters:
  otlp_http/prometheus:
    endpoint: http://prometheus:9090/api/v1/otlp
    sending_queue: {enabled: false}
    retry_on_failure: {enabled: false}
  otlp_http/tempo:
    endpoint: http://tempo:4318
    sending_queue: {enabled: false}
    retry_on_failure: {enabled: false}

service:
  pipelines:
    metrics: {receivers: [otlp], exporters: [otlp_http/prometheus]}
    traces: {receivers: [otlp], exporters: [otlp_http/tempo]}
