{{- if eq .Values.pservers.volume.kind "claim" }}
{{- range $index := until (int .Values.pservers.count) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $.Release.Name }}-pserver-{{ $index }}
  labels: {{- include "outrigger.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    {{- include "outrigger.numbers" $ | nindent 4 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $.Values.pservers.volume.storageClass }}
  storageClassName: {{ toJson . }}
  {{- end }}
  resources:
    requests:
      storage: {{ toJson $.Values.pservers.volume.size }}
{{- end }}
{{- end }}
