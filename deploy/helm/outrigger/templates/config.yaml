apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-config
  labels: {{- include "outrigger.labels" . | nindent 4 }}
  annotations: {{- include "outrigger.numbers" . | nindent 4 }}
data:
  model.toml: {{ toJson .Values.model }}
  probe.sh: {{ .Files.Get "files/probe.sh" | toJson }}
