receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

# No batching and no queue: a request is answered only once it is stored, so what `ledgerprobe export` counts as sent
# cannot be lost here, and readings arrive in order. ledgerprobe batches and retries by itself.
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
