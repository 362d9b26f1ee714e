{{/* The labels of one component: list ROOT COMPONENT. */}}
{{- define "podyard.labels" -}}
app.kubernetes.io/name: podyard
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{- define "podyard.unprivileged" -}}
allowPrivilegeEscalation: false
capabilities: { drop: [ALL] }
{{- end }}

{{/* A daemon's port for /metrics, and the probe of its /healthz: list NAME PORT. */}}
{{- define "podyard.monitored" -}}
ports: [{ name: {{ first . }}, containerPort: {{ last . }} }]
readinessProbe:
  httpGet: { path: /healthz, port: {{ last . }} }
  periodSeconds: 5
{{- end }}
