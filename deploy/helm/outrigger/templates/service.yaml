# Gives each pserver its name in DNS, and lists the metrics port of every pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "outrigger.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "outrigger.labels" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ include "outrigger.metricsPort" . }}}
