apiVersion: 1
providers:
  - name: Steerline
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
