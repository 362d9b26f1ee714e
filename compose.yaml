# A whole cluster on one machine; see docs/deployment.md.
name: podyard

x-podyard: &podyard
  image: podyard:0.1.0
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-daemon: &daemon
  <<: *podyard
  restart: unless-stopped
  depends_on:
    nats: { condition: service_healthy }

x-health: &health { interval: 5s, start_period: 60s }

x-url: &url tls://nats:4222

services:
  init:
    <<: *podyard
    build: .
    pull_policy: build
    command: [sh, /srv/podyard/compose/init.sh]
    network_mode: none
    environment:
      HOSTS: ${HOSTS:-16}
      PODYARD_ACCESS_DIR: /srv/podyard/access
    volumes:
      - &files ./deploy/compose:/srv/podyard/compose:ro
      - access:/srv/podyard/access
      - nats:/srv/podyard/access/servers
      - host-keys:/srv/podyard/access/hosts
      - scheduler-key:/srv/podyard/access/services/scheduler
      - layout-key:/srv/podyard/access/services/layout
      - membership-key:/srv/podyard/access/services/membership
      - grafana-password:/srv/podyard/grafana

  nats:
    image: nats:2.15.1-alpine
    user: "10001:10001"
    command: [sh, /srv/podyard/compose/nats.sh, nats-server, -c, nats.conf]
    restart: unless-stopped
    depends_on:
      init: { condition: service_completed_successfully }
    ports: ["127.0.0.1:4222:4222"]
    volumes: [*files, "nats:/srv/podyard/servers:nocopy"]
    healthcheck:
      test: [CMD, nc, -z, nats, "4222"]
      interval: 5s

  gatekeeper:
    <<: *daemon
    command: podyard access serve /srv/podyard/servers/nats-0 --http 0.0.0.0:9405
    healthcheck: { <<: *health, test: [CMD, python, /srv/podyard/compose/health.py, "9405"] }
    volumes: [*files, "nats:/srv/podyard/servers:nocopy"]

  scheduler:
    <<: *daemon
    command: podyard serve scheduler --config /srv/podyard/compose/cluster.toml --http 0.0.0.0:9401
    healthcheck: { <<: *health, test: [CMD, python, /srv/podyard/compose/health.py, "9401"] }
    environment: { PODYARD_URL: *url, PODYARD_CREDS: /srv/podyard/key/scheduler.nk }
    volumes: [*files, "scheduler-key:/srv/podyard/key:ro"]

  layout:
    <<: *daemon
    command: podyard serve layout --config /srv/podyard/compose/cluster.toml --http 0.0.0.0:9402
    healthcheck: { <<: *health, test: [CMD, python, /srv/podyard/compose/health.py, "9402"] }
    environment: { PODYARD_URL: *url, PODYARD_CREDS: /srv/podyard/key/layout.nk }
    volumes: [*files, "layout-key:/srv/podyard/key:ro"]

  membership:
    <<: *daemon
    command: podyard serve membership --config /srv/podyard/compose/cluster.toml --http 0.0.0.0:9403
    healthcheck: { <<: *health, test: [CMD, python, /srv/podyard/compose/health.py, "9403"] }
    environment: { PODYARD_URL: *url, PODYARD_CREDS: /srv/podyard/key/membership.nk }
    volumes: [*files, "membership-key:/srv/podyard/key:ro"]

  executor:
    <<: *daemon
    command: sh /srv/podyard/compose/executor.sh --devices ${DEVICES:-2} --http 0.0.0.0:9400
    healthcheck: { <<: *health, test: [CMD, python, /srv/podyard/compose/health.py, "9400"] }
    environment: { PODYARD_URL: *url }
    deploy: { replicas: 2 }
    # Its jobs are saved and moved first, which needs membership.
    stop_grace_period: 40s
    depends_on:
      membership: { condition: service_healthy }
    volumes:
      - *files
      - host-keys:/srv/podyard/keys:ro
      - checkpoints:/srv/podyard/checkpoints

  # docker compose run --rm admin podyard hosts
  admin:
    <<: *podyard
    profiles: [admin]
    command: [podyard, hosts]
    environment:
      PODYARD_URL: *url
      PODYARD_CREDS: /srv/podyard/access/admins/admin/admin.nk
      PODYARD_ACCESS_DIR: /srv/podyard/access
    working_dir: /srv/podyard/examples
    volumes:
      - ./examples:/srv/podyard/examples:ro
      - access:/srv/podyard/access
      - nats:/srv/podyard/access/servers
      - host-keys:/srv/podyard/access/hosts
      - checkpoints:/srv/podyard/checkpoints:ro

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 10s

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    depends_on:
      init: { condition: service_completed_successfully }
      prometheus: { condition: service_healthy }
    environment:
      # Docker hands its client's proxy to every container.
      NO_PROXY: prometheus
      GF_SECURITY_ADMIN_PASSWORD__FILE: /srv/podyard/grafana/password
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana-password:/srv/podyard/grafana:ro
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", --spider, "http://127.0.0.1:3000/api/health"]
      interval: 10s

volumes:
  access:
  checkpoints:
  grafana:
  grafana-password:
  host-keys:
  layout-key:
  membership-key:
  nats:
  prometheus:
  scheduler-key:
