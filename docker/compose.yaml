# ./init.sh && docker compose up -d
# Settings come from .env. docs/deployment.md lists them.
name: steerline

x-confined: &confined
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates, so weeks of logs do not fill the disk

x-steerline: &steerline
  <<: *confined
  image: steerline:0.1.0
  pull_policy: never # the server's build makes it

x-tool: &tool
  <<: *steerline
  user: ${TOOLS_USER:-2000:0}
  working_dir: /work
  volumes: ["${WORK_DIR:-./work}:/work"]
  environment:
    HOME: /tmp
    STEERLINE_URL: http://server:8000
    STEERLINE_API_KEY: ${STEERLINE_ADMIN_KEY} # each of them uploads vectors
    ANTHROPIC_API_KEY:
    STEERLINE_JUDGE_URL:
    STEERLINE_JUDGE_API_KEY:
  depends_on:
    server: { condition: service_healthy }

services:
  server:
    <<: *steerline
    build: { context: .., dockerfile: docker/Dockerfile }
    command: >-
      serve ${MODEL:-Qwen/Qwen2.5-32B-Instruct} --host 0.0.0.0 --port 8000
      --max-model-len ${MAX_MODEL_LEN:-8192}
      ${GPU_MEMORY_UTILIZATION:+--gpu-memory-utilization=$GPU_MEMORY_UTILIZATION}
      ${MODEL_FLAGS:-} ${EXTRA_FLAGS:-}
    environment:
      STEERLINE_API_KEY: ${STEERLINE_API_KEY:?run ./init.sh to make the keys}
      STEERLINE_ADMIN_KEY: ${STEERLINE_ADMIN_KEY:?run ./init.sh to make the keys}
      STEERLINE_LAYER: ${LAYER:-} # by default the model's own: 40 for Qwen2.5-32B and Gemma 3 27B
      STEERLINE_PRESETS: /etc/steerline/presets.yaml
      STEERLINE_DEFAULT_STEERING: ${DEFAULT_STEERING:-}
      STEERLINE_LOCK_STEERING: ${LOCK_STEERING:-}
      HF_TOKEN:
      CUDA_DEVICE_ORDER: PCI_BUS_ID # as nvidia-smi numbers them
      CUDA_VISIBLE_DEVICES: ${GPUS:-0}
    ports: ["${BIND_ADDRESS:-127.0.0.1}:${PORT:-8000}:8000"]
    volumes:
      - ${WEIGHTS_DIR:-weights}:/home/vllm/weights
      - compile-cache:/home/vllm/.cache
      - ${VECTORS_DIR:-vectors}:/home/vllm/.steerline/vectors
      - ./presets.yaml:/etc/steerline/presets.yaml:ro
    shm_size: 16gb
    ulimits:
      memlock: -1
      nofile: 65536
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/health"]
      interval: 15s
      timeout: 10s
      retries: 4
      start_period: 2h # the first start downloads 66 GB; the first success ends this period
    restart: unless-stopped
    stop_grace_period: 60s # the server drains for up to 30

  # docker compose run --rm extract|eval|load [ARGUMENTS]
  extract:
    <<: *tool
    profiles: [extract]
    entrypoint: [steerline, directions, extract]

  eval:
    <<: *tool
    profiles: [eval]
    entrypoint: [steerline, eval]
    command: [sycophancy]

  load:
    <<: *tool
    profiles: [load]
    entrypoint: [steerline, load]
    command: [--max-concurrency, "8,32", --distinct-steerings, "0,32", --num-prompts, "200"]

  # docker compose --profile monitoring up -d
  prometheus: # it has no login, so it has no port
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --storage.tsdb.retention.size=5GB
    secrets: [{ source: api_key, uid: "65534", gid: "65534" }]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.3.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./init.sh to make the keys}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/steerline.json
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

secrets:
  api_key: { environment: STEERLINE_API_KEY }

volumes:
  weights:
  compile-cache:
  vectors:
  prometheus:
  grafana:
