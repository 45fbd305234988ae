# A CPU cluster on one host: docker compose -f deploy/compose.yaml up --build
# docs/deploying.md lists the variables that it reads.
name: kvrelay

# A variable with no value is passed on only if it is set. Services read these two from the volume
# `secrets`. They are listed so that Compose replaces a container when one changes.
x-environment: &environment
  KVRELAY_CLUSTER_TOKEN:
  REDIS_PASSWORD:

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  target: cpu
  args: [TORCH_INDEX_URL]

x-health: &health
  interval: 10s
  timeout: 10s
  start_period: 1h # This allows for the model's download. The first success ends it.

x-service: &service
  build: *build
  entrypoint: [sh, -ec, '. /secrets/environment; exec kvrelay "$$@"', kvrelay]
  volumes: ["secrets:/secrets:ro"]
  init: true
  restart: unless-stopped
  stop_grace_period: 30s # This must be longer than --shutdown-timeout.
  cap_drop: [ALL]
  depends_on:
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *service
  environment:
    <<: *environment
    HF_TOKEN:
    UCX_TLS: tcp # Containers cannot reach each other's memory.
  volumes: ["secrets:/secrets:ro", "models:/models", "kv-cache:/kv-cache"]
  mem_limit: ${WORKER_MEMORY:-0} # With 0, there is no limit.
  healthcheck:
    <<: *health
    test: [CMD, kvrelay, probe, "127.0.0.1:50052"]

services:
  # This service runs first, and exits. It generates each secret that is not given. It does so only
  # once, so that a container that starts later agrees with the rest. No secret is ever put on a
  # command line, which all users can read.
  secrets:
    build: *build
    network_mode: none
    cap_drop: [ALL]
    environment: *environment
    volumes: ["secrets:/secrets"]
    entrypoint: [python, -c]
    command:
      - |
        import hashlib, os, pathlib, secrets, shlex, urllib.parse

        os.umask(0o077)
        os.chdir("/secrets")

        def save(name, text):
            pathlib.Path("draft").write_text(text)
            os.replace("draft", name)

        def secret(name):
            if not os.path.exists(name):
                save(name, secrets.token_hex(24))
            return os.environ.get(name) or pathlib.Path(name).read_text()

        password = secret("REDIS_PASSWORD")
        digest = hashlib.sha256(password.encode()).hexdigest()
        save("redis.conf", f"user default on #{digest} ~* &* +@all\n")
        variables = {
            "KVRELAY_CLUSTER_TOKEN": secret("KVRELAY_CLUSTER_TOKEN"),
            "KVRELAY_REDIS_URL": f"redis://:{urllib.parse.quote(password, safe='')}@redis:6379",
        }
        lines = [
            f'[ -n "$${name}" ] || export {name}={shlex.quote(value)}\n'
            for name, value in variables.items()
        ]
        save("environment", "".join(lines))

  redis:
    image: redis:7
    user: "10001:10001" # This user owns the secrets.
    command: [redis-server, /secrets/redis.conf, --save, ""]
    environment:
      REDIS_PASSWORD:
    volumes: ["secrets:/secrets:ro"]
    cap_drop: [ALL]
    depends_on:
      secrets:
        condition: service_completed_successfully
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s

  prefill:
    <<: *worker
    cpuset: ${PREFILL_CPUS:-}
    command: >-
      prefill "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --host=0.0.0.0 --grpc-port=50052
      ${KV_OFFLOADING_SIZE:+--kv-offloading-size=${KV_OFFLOADING_SIZE}}
      ${KV_DISK_CACHE_SIZE:+--kv-disk-cache=/kv-cache --kv-disk-cache-size=${KV_DISK_CACHE_SIZE}}
      --log-format=${LOG_FORMAT:-text} ${WORKER_ARGS:-} ${PREFILL_ARGS:-}

  decode:
    <<: *worker
    cpuset: ${DECODE_CPUS:-}
    command: >-
      decode "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --host=0.0.0.0 --grpc-port=50052
      ${KV_OFFLOADING_SIZE:+--kv-offloading-size=${KV_OFFLOADING_SIZE}}
      ${KV_DISK_CACHE_SIZE:+--kv-disk-cache=/kv-cache --kv-disk-cache-size=${KV_DISK_CACHE_SIZE}}
      --log-format=${LOG_FORMAT:-text} ${WORKER_ARGS:-} ${DECODE_ARGS:-}

  router: &router
    <<: *service
    command: router --host=0.0.0.0 --log-format=${LOG_FORMAT:-text} ${ROUTER_ARGS:-}
    environment:
      <<: *environment
      KVRELAY_API_KEY:
    ports: ["127.0.0.1:${GRPC_PORTS:-50051}:50051"]
    depends_on: # With these, `down` drains a router before it stops the workers.
      redis:
        condition: service_healthy
      decode:
        condition: service_started
    healthcheck:
      <<: *health
      test: [CMD, kvrelay, probe, "127.0.0.1:50051"]

  # If either router stops, the gateway resumes its streams on the other. This is not a replica of
  # `router`, because only one container can have the host's port 50051.
  second-router:
    <<: *router
    ports: ["127.0.0.1:${SECOND_GRPC_PORT:-}:50051"] # With no number, Docker picks a free port.

  gateway:
    <<: *service
    # Prometheus needs the host name `gateway`. Once one name is allowed, the gateway refuses
    # others, as a gateway on loopback does.
    command: >-
      gateway --host=0.0.0.0 --allowed-hosts=gateway,${ALLOWED_HOSTS:-localhost}
      ${RESPONSE_STORE_TTL:+--response-store-ttl=${RESPONSE_STORE_TTL}}
      --log-format=${LOG_FORMAT:-text} ${GATEWAY_ARGS:-}
    environment:
      <<: *environment
      KVRELAY_API_KEY:
    ports: ["127.0.0.1:${HTTP_PORTS:-8000}:8000"]
    depends_on: [router, second-router]
    healthcheck:
      <<: *health
      test: [CMD, kvrelay, probe, "http://127.0.0.1:8000"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    configs:
      - source: prometheus
        target: /etc/prometheus/prometheus.yml
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvrelay.json
    configs:
      - source: grafana-data
        target: /etc/grafana/provisioning/datasources/kvrelay.yaml
      - source: grafana-dashboards
        target: /etc/grafana/provisioning/dashboards/kvrelay.yaml
    volumes: ["./grafana:/etc/grafana/dashboards:ro"]
    ports: ["127.0.0.1:3000:3000"]

configs:
  prometheus:
    content: |
      scrape_configs:
        - job_name: kvrelay
          scrape_interval: 10s
          authorization:
            credentials: |-
              ${KVRELAY_API_KEY:-none}
          static_configs: # One target is enough, since any gateway reports the whole cluster.
            - targets: ["gateway:8000"]
  grafana-data:
    content: |
      apiVersion: 1
      datasources:
        - name: Prometheus
          type: prometheus
          access: proxy
          url: http://prometheus:9090
          isDefault: true
  grafana-dashboards:
    content: |
      apiVersion: 1
      providers:
        - name: kvrelay
          options:
            path: /etc/grafana/dashboards

volumes:
  kv-cache: # All workers share it. It stays empty unless KV_DISK_CACHE_SIZE is set.
  models:
  secrets:
