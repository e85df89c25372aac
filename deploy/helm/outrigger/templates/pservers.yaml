{{- /*
Each pserver is a Job of its own. The pods of one Indexed Job could not have a claim each, and those
of a StatefulSet would never end.
*/}}
{{- $digest := include "outrigger.pserverDigest" . }}
{{- $role := .Values.pservers }}
{{- $context := dict "root" . "role" $role }}
{{- $labels := include "outrigger.labels" . | fromYaml | merge (dict "app.kubernetes.io/component" "pserver") }}
{{- range $index := until (int $role.count) }}
{{- $name := printf "%s-pserver-%d" $.Release.Name $index }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-{{ $digest }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  backoffLimit: {{ int $.Values.maxRestarts }}
  {{- include "outrigger.failurePolicy" $ | nindent 2 }}
  template:
    metadata:
      labels:
        {{- toYaml $labels | nindent 8 }}
        outrigger/pserver: {{ quote $index }}
        outrigger/digest: {{ quote $digest }}
        outrigger/pserver-digest: {{ quote $digest }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      hostname: {{ $name }}
      subdomain: {{ quote $.Release.Name }}
      {{- include "outrigger.podFields" $context | nindent 6 }}
      affinity:
        nodeAffinity: {{ toJson $role.nodeAffinity }}
        podAntiAffinity:
          {{- include "outrigger.afterOldPods" (dict "root" $ "label" "outrigger/pserver-digest" "digests" (list $digest)) | nindent 10 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          labelSelector: {matchLabels: {{ toJson $labels }}}
          maxSkew: 1
          {{- if eq $role.spread "required" }}
          whenUnsatisfiable: DoNotSchedule
          minDomains: {{ int $role.count }}
          {{- else }}
          whenUnsatisfiable: ScheduleAnyway
          {{- end }}
      containers:
        - command: [outrigger, pserver]
          # A flag's last use wins, so the user's flags come first.
          args:
            {{- include "outrigger.literalArgs" $role.args | indent 12 }}
            {{- include "outrigger.sharedArgs" $ | nindent 12 }}
            - --save_dir=/checkpoints
            - --num_pservers={{ int $role.count }}
            - --await_trainers
          {{- include "outrigger.containerFields" $context | nindent 10 }}
          ports:
            - {name: pserver, containerPort: {{ include "outrigger.port" $ }}}
            - {name: metrics, containerPort: {{ include "outrigger.metricsPort" $ }}}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
            {{- include "outrigger.sharedMounts" $ | nindent 12 }}
      volumes:
        - name: checkpoints
          {{- if eq $role.volume.kind "claim" }}
          persistentVolumeClaim: {claimName: {{ $name }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- include "outrigger.sharedVolumes" $ | nindent 8 }}
{{- end }}
