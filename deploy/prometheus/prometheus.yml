global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  # List standbys too.
  - job_name: podyard-services
    static_configs:
      - targets: ["scheduler:9400", "layout:9400", "membership:9400"]

  # Give each membership process an entry: the leader lists the executors, and a standby none.
  - job_name: podyard-executors
    http_sd_configs:
      - url: http://membership:9400/targets
        refresh_interval: 10s
