{{- if not .Values.tokenSecret }}
{{- $name := print .Release.Name "-token" }}
{{- $current := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "outrigger.labels" . | nindent 4 }}
# With a new token, running processes would refuse a restarted one.
immutable: true
data:
  token: {{ dig "data" "token" (randAlphaNum 44 | b64enc) $current | quote }}
{{- end }}
