# promtool test rules alerts_test.yml
rule_files: [alerts.yml]

tests:
  - name: PodyardJobStalled
    interval: 1m
    input_series:
      - { series: 'podyard_job_step_age_seconds{job_id="j-stuck"}', values: 0+60x30 }
      - { series: 'podyard_job_step_seconds{job_id="j-stuck"}', values: 1x30 }
      - { series: 'podyard_job_step_age_seconds{job_id="j-fine"}', values: 1x30 }
      - { series: 'podyard_job_step_age_seconds{job_id="j-long-steps"}', values: 0+60x30 }
      - { series: 'podyard_job_step_seconds{job_id="j-long-steps"}', values: 1500x30 }
    alert_rule_test:
      - { eval_time: 15m, alertname: PodyardJobStalled, exp_alerts: [] }
      - eval_time: 17m
        alertname: PodyardJobStalled
        exp_alerts:
          - exp_labels: { severity: warning, job_id: j-stuck }
            exp_annotations:
              summary: "j-stuck holds devices and finishes no step."
              action: "Read `podyard status` and `podyard logs` for the job; cancel it if it cannot go on."

  - name: PodyardHostLost
    interval: 1m
    input_series:
      - { series: 'podyard_host_unready{host="gone",state="lost"}', values: 1x10 }
      - { series: 'podyard_host_unready{host="rebooted",state="lost"}', values: 1 stale }
      - { series: 'podyard_host_unready{host="drained",state="draining"}', values: 1x10 }
    alert_rule_test:
      - { eval_time: 1m, alertname: PodyardHostLost, exp_alerts: [] }
      - eval_time: 3m
        alertname: PodyardHostLost
        exp_alerts:
          - exp_labels: { severity: warning, host: gone }
            exp_annotations:
              summary: "gone is lost."
              action: "Check the machine and restart its executor; `podyard hosts` says how it was lost."

  - name: PodyardZoneHot
    interval: 1m
    input_series:
      - { series: 'podyard_zone_heat{zone="east",heat="critical"}', values: 1x10 }
      - { series: 'podyard_zone_heat{zone="west",heat="warm"}', values: 1x10 }
    alert_rule_test:
      - { eval_time: 1m, alertname: PodyardZoneHot, exp_alerts: [] }
      - eval_time: 3m
        alertname: PodyardZoneHot
        exp_alerts:
          - exp_labels: { severity: critical, zone: east }
            exp_annotations:
              summary: "east is at its critical temperature or throttling."
              action: "Check the zone's cooling; `podyard map --by temperature` shows its hosts."

  - name: PodyardNoLeader
    interval: 1m
    input_series:
      - { series: 'podyard_leader{service="scheduler",instance="a"}', values: 1 1 0x10 }
      - { series: 'podyard_leader{service="scheduler",instance="b"}', values: 0 0 1x10 }
      - { series: 'podyard_leader{service="layout"}', values: 1 1 0x10 }
      - { series: 'podyard_leader{service="membership"}', values: 1 1 stale }
    alert_rule_test:
      - { eval_time: 1m, alertname: PodyardNoLeader, exp_alerts: [] }
      - eval_time: 4m
        alertname: PodyardNoLeader
        exp_alerts:
          - exp_labels: { severity: critical, service: layout }
            exp_annotations:
              summary: "layout has no leader; running jobs go on, but none starts or recovers."
              action: "Run `podyard doctor`, then check NATS and the service's /healthz and log."
          - exp_labels: { severity: critical, service: membership }
            exp_annotations:
              summary: "membership has no leader; running jobs go on, but none starts or recovers."
              action: "Run `podyard doctor`, then check NATS and the service's /healthz and log."

  - name: PodyardCheckpointStale
    interval: 1m
    input_series:
      - { series: 'podyard_job_checkpoint_age_seconds{job_id="j-full-disk"}', values: 0+60x60 }
      - { series: 'podyard_job_checkpoint_interval_seconds{job_id="j-full-disk"}', values: 600x60 }
      - { series: 'podyard_job_checkpoint_age_seconds{job_id="j-hourly"}', values: 0+60x60 }
      - { series: 'podyard_job_checkpoint_interval_seconds{job_id="j-hourly"}', values: 3600x60 }
    alert_rule_test:
      - { eval_time: 39m, alertname: PodyardCheckpointStale, exp_alerts: [] }
      - eval_time: 42m
        alertname: PodyardCheckpointStale
        exp_alerts:
          - exp_labels: { severity: warning, job_id: j-full-disk }
            exp_annotations:
              summary: "j-full-disk has missed three checkpoints."
              action: "See the warning in `podyard status`; check room and permissions in the checkpoint folder."

  - name: PodyardQueueStarved
    interval: 1m
    input_series:
      - { series: 'podyard_queue_longest_wait_seconds{queue="starved"}', values: 21000+60x30 }
      - { series: 'podyard_queue_running_jobs{queue="starved"}', values: 0x30 }
      - { series: 'podyard_queue_longest_wait_seconds{queue="busy"}', values: 21000+60x30 }
      - { series: 'podyard_queue_running_jobs{queue="busy"}', values: 3x30 }
    alert_rule_test:
      - { eval_time: 19m, alertname: PodyardQueueStarved, exp_alerts: [] }
      - eval_time: 22m
        alertname: PodyardQueueStarved
        exp_alerts:
          - exp_labels: { severity: warning, queue: starved }
            exp_annotations:
              summary: "starved has a job that has waited six hours, and has run none for an hour."
              action: "`podyard jobs --state pending` gives the reason; raise the queue's quota, or add hosts."

  - name: PodyardPodUnaccounted
    interval: 1m
    input_series:
      - { series: 'podyard_provisioned_pod_unaccounted{pod="stuck"}', values: 1x40 }
      - { series: 'podyard_provisioned_pod_unaccounted{pod="deleted"}', values: 1x5 stale }
    alert_rule_test:
      - { eval_time: 29m, alertname: PodyardPodUnaccounted, exp_alerts: [] }
      - eval_time: 32m
        alertname: PodyardPodUnaccounted
        exp_alerts:
          - exp_labels: { severity: critical, pod: stuck }
            exp_annotations:
              summary: "stuck may be costing money, and nothing accounts for it."
              action: "Read `podyard pods`. Mend what keeps it from being deleted, or delete it in its cloud."

  - name: PodyardProvisionerDown
    interval: 1m
    input_series:
      - { series: 'podyard_provisioned_pods{source="spot",state="ready"}', values: 2x10 stale }
      - { series: 'podyard_leader{service="provisioner"}', values: 1x10 stale }
    alert_rule_test:
      - { eval_time: 10m, alertname: PodyardProvisionerDown, exp_alerts: [] }
      - eval_time: 18m
        alertname: PodyardProvisionerDown
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: "The provisioner has pods and no leader."
              action: "Start `podyard serve provisioner`; until then no pod is replaced or given back."

  - name: PodyardNatsDiskFull
    interval: 1m
    input_series:
      - { series: 'podyard_nats_store_bytes{instance="full",state="used"}', values: 40000000000x20 }
      - { series: 'podyard_nats_store_bytes{instance="full",state="free"}', values: 5000000000x20 }
      - { series: 'podyard_nats_store_bytes{instance="fine",state="used"}', values: 40000000000x20 }
      - { series: 'podyard_nats_store_bytes{instance="fine",state="free"}', values: 20000000000x20 }
    alert_rule_test:
      - { eval_time: 1m, alertname: PodyardNatsDiskFull, exp_alerts: [] }
      - eval_time: 12m
        alertname: PodyardNatsDiskFull
        exp_alerts:
          - exp_labels: { severity: critical, instance: full }
            exp_annotations:
              summary: "The NATS server beside full is running out of room."
              action: "Free or enlarge its disk and restart it, or shorten `retention`; a full store takes no jobs."

  - name: PodyardTargetDown
    interval: 1m
    input_series:
      - { series: 'up{job="podyard-executors",instance="gone"}', values: 0x20 }
      - { series: 'up{job="podyard-services",instance="fine"}', values: 1x20 }
      - { series: 'up{job="other",instance="foreign"}', values: 0x20 }
    alert_rule_test:
      - { eval_time: 1m, alertname: PodyardTargetDown, exp_alerts: [] }
      - eval_time: 12m
        alertname: PodyardTargetDown
        exp_alerts:
          - exp_labels: { severity: warning, instance: gone, job: podyard-executors }
            exp_annotations:
              summary: "gone cannot be scraped, so its alerts cannot fire."
              action: "Start the process, or check its `--http` address and the firewall."

  - name: PodyardCertificateExpiring
    interval: 1m
    input_series:
      - { series: 'podyard_certificate_expiry_timestamp_seconds{instance="nats",certificate="server"}', values: 2000000x20 }
      - { series: 'podyard_certificate_expiry_timestamp_seconds{instance="nats",certificate="authority"}', values: 9000000x20 }
    alert_rule_test:
      - { eval_time: 1m, alertname: PodyardCertificateExpiring, exp_alerts: [] }
      - eval_time: 12m
        alertname: PodyardCertificateExpiring
        exp_alerts:
          - exp_labels: { severity: warning, instance: nats, certificate: server }
            exp_annotations:
              summary: "The server certificate at nats expires within 30 days."
              action: "Renew a server's with `podyard access init` and `reload`; the authority's needs a new access folder."
