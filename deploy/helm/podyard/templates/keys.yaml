# The control plane makes the hosts' keys, and may write each pool's Secret and nothing else.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-control
{{- range $pool, $_ := .Values.pools }}
{{- $name := printf "%s-%s" $.Release.Name $pool }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "podyard.labels" (list $ $pool) | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
rules:
  - { apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}], verbs: [patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $.Release.Name }}-control, namespace: {{ $.Release.Namespace | quote }} }
{{- end }}
