apiVersion: 1
providers:
  - name: podyard
    folder: Podyard
    type: file
    options:
      path: /etc/grafana/dashboards
