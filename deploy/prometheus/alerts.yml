groups:
  - name: podyard
    rules:
      - alert: PodyardJobStalled
        expr: |
          max by (job_id) (podyard_job_step_age_seconds) > 600
          unless max by (job_id) (podyard_job_step_age_seconds)
            < 10 * max by (job_id) (podyard_job_step_seconds)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_id }} holds devices and finishes no step."
          action: "Read `podyard status` and `podyard logs` for the job; cancel it if it cannot go on."

      - alert: PodyardHostLost
        expr: max by (host) (podyard_host_unready{state="lost"}) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.host }} is lost."
          action: "Check the machine and restart its executor; `podyard hosts` says how it was lost."

      - alert: PodyardZoneHot
        expr: max by (zone) (podyard_zone_heat{heat="critical"}) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.zone }} is at its critical temperature or throttling."
          action: "Check the zone's cooling; `podyard map --by temperature` shows its hosts."

      - alert: PodyardNoLeader
        expr: |
          (absent(podyard_leader{service="scheduler"})
            or max by (service) (podyard_leader{service="scheduler"}) == 0)
          or (absent(podyard_leader{service="layout"})
            or max by (service) (podyard_leader{service="layout"}) == 0)
          or (absent(podyard_leader{service="membership"})
            or max by (service) (podyard_leader{service="membership"}) == 0)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }} has no leader; running jobs go on, but none starts or recovers."
          action: "Run `podyard doctor`, then check NATS and the service's /healthz and log."

      - alert: PodyardCheckpointStale
        expr: |
          max by (job_id) (podyard_job_checkpoint_age_seconds)
          > 3 * max by (job_id) (podyard_job_checkpoint_interval_seconds) + 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_id }} has missed three checkpoints."
          action: "See the warning in `podyard status`; check room and permissions in the checkpoint folder."

      - alert: PodyardQueueStarved
        expr: |
          max by (queue) (podyard_queue_longest_wait_seconds) > 6 * 3600
          unless max by (queue) (max_over_time(podyard_queue_running_jobs[1h])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} has a job that has waited six hours, and has run none for an hour."
          action: "`podyard jobs --state pending` gives the reason; raise the queue's quota, or add hosts."

      - alert: PodyardPodUnaccounted
        expr: max by (pod) (podyard_provisioned_pod_unaccounted) > 0
        for: 30m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.pod }} may be costing money, and nothing accounts for it."
          action: "Read `podyard pods`. Mend what keeps it from being deleted, or delete it in its cloud."

      - alert: PodyardProvisionerDown
        expr: |
          sum(last_over_time(podyard_provisioned_pods[1d])) > 0
          unless max(podyard_leader{service="provisioner"}) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The provisioner has pods and no leader."
          action: "Start `podyard serve provisioner`; until then no pod is replaced or given back."

      - alert: PodyardNatsDiskFull
        expr: |
          max by (instance) (podyard_nats_store_bytes{state="free"}) < 1e9
          or max by (instance) (podyard_nats_store_bytes{state="free"})
            < 0.25 * max by (instance) (podyard_nats_store_bytes{state="used"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The NATS server beside {{ $labels.instance }} is running out of room."
          action: "Free or enlarge its disk and restart it, or shorten `retention`; a full store takes no jobs."

      - alert: PodyardTargetDown
        expr: up{job=~"podyard-.*"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped, so its alerts cannot fire."
          action: "Start the process, or check its `--http` address and the firewall."

      - alert: PodyardCertificateExpiring
        expr: podyard_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.certificate }} certificate at {{ $labels.instance }} expires within 30 days."
          action: "Renew a server's with `podyard access init` and `reload`; the authority's needs a new access folder."
