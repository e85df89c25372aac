{{- /*
The servers follow the job in its object store. They do not have the job's labels, since the job's new
pods wait until all earlier pods with those labels have ended.
*/}}
{{- $role := .Values.serve | default dict }}
{{- if $role.replicas }}
{{- $values := .Values }}
{{- if not $values.output.url }}
{{- fail "the servers read the job's checkpoints from an object store; set output.url" }}
{{- end }}
{{- $labels := dict "app.kubernetes.io/name" "outrigger-serve" "app.kubernetes.io/instance" .Release.Name }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-serve
  labels: {{ toJson $labels }}
spec:
  replicas: {{ int $role.replicas }}
  selector: {matchLabels: {{ toJson $labels }}}
  template:
    metadata:
      labels: {{ toJson $labels }}
      annotations: {{ toJson $values.podAnnotations }}
    spec:
      {{- include "outrigger.podFields" (dict "root" . "role" $role "restartPolicy" "Always") | nindent 6 }}
      containers:
        - command: [outrigger, serve]
          # A flag's last use wins, so the user's flags come first.
          args:
            {{- include "outrigger.literalArgs" $role.args | indent 12 }}
            {{- include "outrigger.literalArgs" (list (print "--model=" $values.output.url)) | indent 12 }}
            - --follow
            - --model_name=model
            - {{ print "--host=" $values.listenAddress | toJson }}
            - --port=8080
          {{- include "outrigger.basicContainerFields" (dict "root" . "resources" ($role.resources | default dict)) | nindent 10 }}
          ports:
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /, port: http}
            periodSeconds: {{ div $values.frozenTimeout 3 }}
            timeoutSeconds: {{ div $values.frozenTimeout 3 }}
          readinessProbe:
            httpGet: {path: /v1/models/model, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          volumeMounts:
            {{- include "outrigger.sharedMounts" . | nindent 12 }}
      volumes:
        {{- include "outrigger.sharedVolumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-serve
  labels: {{ toJson $labels }}
spec:
  selector: {{ toJson $labels }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- end }}
