global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

# The ports are those of Compose and of the systemd units alike. The names are Compose's: under
# systemd, put the control machine's in their place.
scrape_configs:
  # List standbys too, and provisioner:9404 if the cluster has one.
  - job_name: podyard-services
    static_configs:
      - targets: ["scheduler:9401", "layout:9402", "membership:9403", "gatekeeper:9405"]

  # Give each membership process an entry: the leader lists the executors, and a standby none.
  - job_name: podyard-executors
    http_sd_configs:
      - url: http://membership:9403/targets
        refresh_interval: 10s
