{{- $digest := include "outrigger.trainerDigest" . }}
{{- $pserverDigest := include "outrigger.pserverDigest" . }}
{{- $role := .Values.trainers }}
{{- $context := dict "root" . "role" $role }}
{{- $labels := include "outrigger.labels" . | fromYaml | merge (dict "app.kubernetes.io/component" "trainer") }}
{{- $workers := include "outrigger.workers" . }}
{{- $userArgs := $role.args }}
{{- range .Values.data.train }}{{ $userArgs = append $userArgs (print "--train_data=" .) }}{{ end }}
{{- range .Values.data.test }}{{ $userArgs = append $userArgs (print "--test_data=" .) }}{{ end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-trainer-{{ $digest }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ $workers }}
  parallelism: {{ $workers }}
  backoffLimitPerIndex: {{ int .Values.maxRestarts }}
  maxFailedIndexes: 0
  {{- include "outrigger.failurePolicy" . | nindent 2 }}
  template:
    metadata:
      labels:
        {{- toYaml $labels | nindent 8 }}
        outrigger/digest: {{ quote $digest }}
        # By this label, new pservers wait for the trainers of the old ones.
        outrigger/pserver-digest: {{ quote $pserverDigest }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "outrigger.podFields" $context | nindent 6 }}
      affinity:
        nodeAffinity: {{ toJson $role.nodeAffinity }}
        podAntiAffinity:
          {{- include "outrigger.afterOldPods" (dict "root" . "label" "outrigger/digest" "digests" (list $digest $pserverDigest)) | nindent 10 }}
      containers:
        - command: [outrigger, train]
          # A flag's last use wins, so the user's flags come first.
          args:
            {{- include "outrigger.literalArgs" $userArgs | indent 12 }}
            {{- include "outrigger.sharedArgs" . | nindent 12 }}
            - --config=/etc/outrigger/model.toml
            - --save_dir=/output/{{ .Release.Name }}
            - --pservers={{ include "outrigger.pserverList" . }}
            - --num_workers={{ $workers }}
            - --trainer_id=$(JOB_COMPLETION_INDEX)
            {{- if $role.gpus }}
            - --use_gpu=1
            - --trainer_count={{ int $role.gpus }}
            {{- end }}
          workingDir: /data
          {{- include "outrigger.containerFields" $context | nindent 10 }}
          ports:
            - {name: metrics, containerPort: {{ include "outrigger.metricsPort" . }}}
          volumeMounts:
            - {name: output, mountPath: /output}
            {{- if .Values.data.claim }}
            - {name: {{ eq .Values.data.claim .Values.output.claim | ternary "output" "data" }}, mountPath: /data, readOnly: true}
            {{- end }}
            {{- include "outrigger.sharedMounts" . | nindent 12 }}
      volumes:
        - name: output
          {{- with .Values.output.claim }}
          persistentVolumeClaim: {claimName: {{ toJson . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- /* A pod that names one claim in two volumes may never start. */}}
        {{- if and .Values.data.claim (ne .Values.data.claim .Values.output.claim) }}
        - name: data
          persistentVolumeClaim: {claimName: {{ toJson .Values.data.claim }}, readOnly: true}
        {{- end }}
        {{- include "outrigger.sharedVolumes" . | nindent 8 }}
