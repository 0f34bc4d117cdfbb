server:
  http_listen_port: 3200

distributor:
  receivers:
    otlp:
      protocols:
        http: {endpoint: "0.0.0.0:4318"}

# `ledgerprobe export` sends a run at its own times, up to 14 days old as for Prometheus. By default Tempo files a trace
# under the time of its arrival, give or take two minutes, and a search at the run's time misses it.
live_store:
  wal: {ingestion_time_range_slack: 336h}

query_frontend:
  search: {max_duration: 360h}

overrides:
  defaults:
    global: {max_bytes_per_trace: 20000000} # room for the largest step, even if it is sent again

storage:
  trace:
    blocklist_poll: 30s # an old trace is found only once its block has been polled
    backend: local
    wal: {path: /var/tempo/wal}
    local: {path: /var/tempo/blocks}

usage_report:
  reporting_enabled: false
