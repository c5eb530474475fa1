apiVersion: 1
providers:
  - name: Onceward
    type: file
    options:
      path: /etc/grafana/dashboards
