{{- range $pool, $settings := .Values.pools }}
{{- $name := printf "%s-%s" $.Release.Name $pool }}
{{- $labels := include "podyard.labels" (list $ $pool) }}
{{- $image := $settings.image | default $.Values.image }}
{{- $nodes := deepCopy ($settings.nodeSelector | default dict) }}
{{- $devices := dict }}
{{- with $settings.nodePool }}{{ $_ := set $nodes "cloud.google.com/gke-nodepool" . }}{{ end }}
{{- with $settings.gpus }}{{ $_ := set $devices "nvidia.com/gpu" . }}{{ end }}
{{- with $settings.tpu }}
{{- $_ := set $devices "google.com/tpu" .chips }}
{{- $_ := set $nodes "cloud.google.com/gke-tpu-accelerator" .accelerator }}
{{- $_ := set $nodes "cloud.google.com/gke-tpu-topology" .topology }}
{{- $chips := 1 }}
{{- range splitList "x" .topology }}{{ $chips = mul $chips . }}{{ end }}
{{- if not (has (mul $settings.hosts .chips | int) (list 0 (int $chips))) }}
{{- fail (printf "the pool %s is a slice of %d chips, which is not %v hosts with %v each" $pool $chips $settings.hosts .chips) }}
{{- end }}
{{- end }}
---
# It gives each host a name by which the others of its slice find it.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ $settings.hosts }}
  podManagementPolicy: Parallel
  # A gang cannot mix releases, so an admin replaces a pool's pods together.
  updateStrategy: { type: OnDelete }
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      serviceAccountName: {{ $.Values.executors.serviceAccount | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The executor takes up to 25 s to save its jobs and hand them over.
      terminationGracePeriodSeconds: 40
      nodeSelector: {{ toJson $nodes }}
      tolerations:
        {{- range keys $devices }}
        - { key: {{ . }}, operator: Exists, effect: NoSchedule }
        {{- end }}
        {{- range $settings.tolerations }}
        - {{ toJson . }}
        {{- end }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- $labels | nindent 18 }}
      securityContext:
        runAsUser: 0
        seccompProfile: { type: RuntimeDefault }
      volumes:
        - { name: pool-keys, secret: { secretName: {{ $name }}, defaultMode: 256 } }
        - { name: key, emptyDir: { medium: Memory } }
        - { name: state, emptyDir: {} }
        - { name: shared-memory, emptyDir: { medium: Memory } }
        {{- with $.Values.checkpoints.claim }}
        - { name: checkpoints, persistentVolumeClaim: { claimName: {{ . | quote }} } }
        {{- end }}
      initContainers:
        # Only this container sees the other hosts' keys.
        - name: take-key
          image: {{ $image | quote }}
          command:
            - sh
            - -ec
            - |
              cd /srv/podyard/pool-keys
              until [ -s "$0.nk" ]; do echo "waiting for the key of $0"; sleep 2; done
              install -m 400 "$0.nk" ca.pem /srv/podyard/key
            - {{ $pool }}-$(INDEX)
          env:
            - &index
              name: INDEX
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
          securityContext: {{- include "podyard.unprivileged" $ | nindent 12 }}
          volumeMounts:
            - { name: pool-keys, mountPath: /srv/podyard/pool-keys, readOnly: true }
            - { name: key, mountPath: /srv/podyard/key }
      containers:
        - name: executor
          image: {{ $image | quote }}
          command:
            - podyard
            - executor
            - --name={{ $pool }}-$(INDEX)
            - --pod={{ $pool }}
            - --address=$(ADDRESS)
            - --http=0.0.0.0:9400
            - --dir=/srv/podyard/state/executor
            - --worker-user={{ $.Values.executors.jobsUser }}
            {{- with $settings.cpuDevices }}
            - --devices={{ . }}
            {{- end }}
            {{- range $settings.flags }}
            - {{ . | quote }}
            {{- end }}
          env:
            - *index
            - { name: ADDRESS, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: PODYARD_URL, value: "tls://{{ $.Release.Name }}" }
            - { name: PODYARD_CREDS, value: "/srv/podyard/key/{{ $pool }}-$(INDEX).nk" }
            {{- with $settings.tpu }}
            {{- $peers := list }}
            {{- range until (int $settings.hosts) }}
            {{- $peers = append $peers (printf "%s-%d.%s" $name . $name) }}
            {{- end }}
            # GKE sets the first two only for an Indexed Job.
            - { name: TPU_WORKER_ID, value: "$(INDEX)" }
            - { name: TPU_WORKER_HOSTNAMES, value: {{ join "," $peers | quote }} }
            - { name: TPU_NAME, value: {{ $pool | quote }} }
            - { name: TPU_TOPOLOGY, value: {{ .topology | quote }} }
            {{- end }}
            {{- range $settings.env }}
            - {{ toJson . }}
            {{- end }}
          {{- include "podyard.monitored" (list "executor" 9400) | nindent 10 }}
          resources: {{ toJson (merge (dict "limits" $devices) (deepCopy ($settings.resources | default dict))) }}
          # It starts as root to read its key, and then gives root up.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [SETUID, SETGID, CHOWN, DAC_OVERRIDE] }
          volumeMounts:
            - { name: key, mountPath: /srv/podyard/key, readOnly: true }
            - { name: state, mountPath: /srv/podyard/state }
            - { name: shared-memory, mountPath: /dev/shm }
            {{- if $.Values.checkpoints.claim }}
            - { name: checkpoints, mountPath: /srv/podyard/checkpoints }
            {{- end }}
{{- end }}
