{{- if eq (empty .Values.checkpoints.bucket) (empty .Values.checkpoints.claim) }}
{{- fail "set either checkpoints.bucket or checkpoints.claim: every host must reach the checkpoints" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "podyard.labels" (list . "control") | nindent 4 }}
data:
  cluster.toml: |
    checkpoint_dir = {{ .Values.checkpoints.bucket | default "/srv/podyard/checkpoints" | toJson }}
    {{- .Values.settings | nindent 4 }}
  share_keys.py: | {{- .Files.Get "files/share_keys.py" | nindent 4 }}
