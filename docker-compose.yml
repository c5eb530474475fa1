# A whole installation to try: `docker compose up`, then open http://localhost:3001.
# The two proxies are at localhost:8080 and localhost:8090.
name: onceward

x-onceward: &onceward
  build: .
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-proxy: &proxy
  <<: *onceward
  command: [run]
  environment:
    ONCEWARD_CONFIG: /etc/onceward/onceward.toml
    ONCEWARD_SECRET_FILE: /var/lib/onceward/secret
  volumes:
    - ./deploy/compose/onceward.toml:/etc/onceward/onceward.toml:ro
    - secret:/var/lib/onceward:ro
  # Longer than give_up, so that every payment under way is finished.
  stop_grace_period: 30s
  restart: unless-stopped
  depends_on:
    secret: { condition: service_completed_successfully }
    redis: { condition: service_healthy }
    api: { condition: service_started }

services:
  proxy-1:
    <<: *proxy
    ports: ["127.0.0.1:8080:8080"]

  proxy-2:
    <<: *proxy
    ports: ["127.0.0.1:8090:8080"]

  # Makes the secret on the first start, and leaves it alone after that.
  secret:
    <<: *onceward
    command: [secret, --file, /var/lib/onceward/secret]
    volumes: ["secret:/var/lib/onceward"]
    healthcheck: { disable: true }

  api:
    <<: *onceward
    command:
      - demo
      - --api-only
      - --listen=0.0.0.0:3000
      - --traffic=http://proxy-1:8080
      - --traffic=http://proxy-2:8080
    healthcheck: { disable: true }

  redis:
    image: redis:8-alpine
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory
      - 512mb
      - --maxmemory-policy
      - noeviction
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/prometheus/rules.yml:/etc/prometheus/rules.yml:ro
    ports: ["127.0.0.1:9091:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/onceward.json
    volumes:
      - ./deploy/compose/grafana-datasource.yml:/etc/grafana/provisioning/datasources/onceward.yml:ro
      - ./deploy/compose/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/onceward.yml:ro
      - ./deploy/grafana:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3001:3000"]

volumes:
  redis:
  secret:
