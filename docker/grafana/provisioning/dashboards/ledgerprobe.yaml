apiVersion: 1

providers:
  - name: ledgerprobe
    folder: ledgerprobe
    type: file
    options:
      path: /etc/grafana/dashboards
