global:
  scrape_interval: 15s

scrape_configs:
  - job_name: steerline
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: ["server:8000"]
