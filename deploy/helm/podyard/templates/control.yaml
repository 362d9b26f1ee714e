{{- $access := "/srv/podyard/control/access" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "podyard.labels" (list . "control") | nindent 4 }}
spec:
  selector: {{- include "podyard.labels" (list . "control") | nindent 4 }}
  # Hosts must reach NATS also while a service is starting.
  publishNotReadyAddresses: true
  ports: [{ name: nats, port: 4222 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-control
  labels: {{- include "podyard.labels" (list . "control") | nindent 4 }}
spec:
  serviceName: {{ .Release.Name }}
  replicas: 1
  selector:
    matchLabels: {{- include "podyard.labels" (list . "control") | nindent 6 }}
  volumeClaimTemplates:
    - metadata: { name: control }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: {{ .Values.control.storage | quote }} } }
        {{- with .Values.control.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
  template:
    metadata:
      labels: {{- include "podyard.labels" (list . "control") | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-control
      # Kubernetes would set PODYARD_PORT and the like.
      enableServiceLinks: false
      nodeSelector: {{ toJson .Values.control.nodeSelector }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      volumes:
        - { name: config, configMap: { name: {{ .Release.Name }} } }
      initContainers:
        # It keeps the keys that exist, adds those of new hosts, and renews the certificate.
        - name: make-keys
          image: {{ .Values.image | quote }}
          command:
            - podyard
            - access
            - init
            - --dir={{ $access }}
            - --servers={{ .Release.Name }}
            - --listen=0.0.0.0
            {{- range $pool, $settings := .Values.pools }}
            {{- range until (int $settings.hosts) }}
            - --hosts={{ $pool }}-{{ . }}
            {{- end }}
            {{- end }}
          securityContext: &unprivileged {{- include "podyard.unprivileged" . | nindent 12 }}
          volumeMounts: &mounts
            - { name: control, mountPath: /srv/podyard/control }
            - { name: config, mountPath: /srv/podyard/config, readOnly: true }
        - name: share-keys
          image: {{ .Values.image | quote }}
          command:
            - python
            - /srv/podyard/config/share_keys.py
            - {{ $access }}
            {{- range $pool, $_ := .Values.pools }}
            - {{ $pool }}={{ $.Release.Name }}-{{ $pool }}
            {{- end }}
          securityContext: *unprivileged
          volumeMounts: *mounts
      containers:
        # `kubectl exec` enters the first container, which is set up for an admin.
        - name: gatekeeper
          image: {{ .Values.image | quote }}
          command:
            - podyard
            - access
            - serve
            - {{ $access }}/servers/nats-0
            - --address=127.0.0.1
            - --http=0.0.0.0:9405
          env:
            - { name: PODYARD_URL, value: "tls://127.0.0.1" }
            - { name: PODYARD_CREDS, value: {{ $access }}/admins/admin/admin.nk }
            - { name: PODYARD_ACCESS_DIR, value: {{ $access }} }
          {{- include "podyard.monitored" (list "gatekeeper" 9405) | nindent 10 }}
          resources: &resources {{ toJson .Values.control.resources }}
          securityContext: *unprivileged
          volumeMounts: *mounts
        - name: nats
          image: {{ .Values.natsImage | quote }}
          command: [nats-server, -c, nats.conf]
          workingDir: {{ $access }}/servers/nats-0
          ports: [{ name: nats, containerPort: 4222 }]
          resources: *resources
          securityContext: *unprivileged
          volumeMounts: *mounts
        {{- range $service, $port := dict "scheduler" 9401 "layout" 9402 "membership" 9403 }}
        - name: {{ $service }}
          image: {{ $.Values.image | quote }}
          command:
            - podyard
            - serve
            - {{ $service }}
            - --config=/srv/podyard/config/cluster.toml
            - --http=0.0.0.0:{{ $port }}
          env:
            - { name: PODYARD_URL, value: "tls://127.0.0.1" }
            - { name: PODYARD_CREDS, value: {{ $access }}/services/{{ $service }}/{{ $service }}.nk }
          {{- include "podyard.monitored" (list $service $port) | nindent 10 }}
          resources: *resources
          securityContext: *unprivileged
          volumeMounts: *mounts
        {{- end }}
