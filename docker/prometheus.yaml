storage:
  tsdb:
    # `ledgerprobe export` stamps points with the run's own times.
    out_of_order_time_window: 14d
