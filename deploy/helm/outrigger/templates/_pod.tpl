{{/* The part of a Job's spec that decides which failures lead to a new pod. */}}
{{- define "outrigger.failurePolicy" -}}
podReplacementPolicy: Failed
podFailurePolicy:
  rules:
    # An eviction, a preemption or a lost node is not the job's fault.
    - action: Ignore
      onPodConditions:
        - {type: DisruptionTarget, status: "True"}
    # A process that has stopped on SIGTERM exits with 143.
    - action: Ignore
      onExitCodes: {containerName: outrigger, operator: In, values: [143]}
    # A restart cannot help after status 2 or 3.
    - action: FailJob
      onExitCodes: {containerName: outrigger, operator: In, values: [2, 3]}
{{- end }}

{{/*
An anti-affinity that keeps a pod pending while a pod whose `label` has none of the `digests` runs
on any node. Helm creates new Jobs before it deletes the old ones, whose processes then still need
time for their checkpoint. All nodes have the same value of the topology key.

This must be the pod's only required term. The scheduler tries a pod again at once only if a deleted
pod has matched all of its terms, and otherwise after five minutes.
*/}}
{{- define "outrigger.afterOldPods" -}}
requiredDuringSchedulingIgnoredDuringExecution:
  - topologyKey: kubernetes.io/os
    labelSelector:
      matchLabels: {{- include "outrigger.labels" .root | nindent 8 }}
      matchExpressions:
        - {key: {{ .label }}, operator: NotIn, values: {{ toJson .digests }}}
{{- end }}

{{/* A list of arguments, in which Kubernetes expands nothing: it reads "$$" as "$". */}}
{{- define "outrigger.literalArgs" }}
{{- range . }}
- {{ replace "$" "$$" . | toJson }}
{{- end }}
{{- end }}

{{/* The flags that pservers and trainers share. */}}
{{- define "outrigger.sharedArgs" -}}
- --job_name={{ .Release.Name }}
- --num_trainers={{ int .Values.ranks }}
- --port={{ include "outrigger.port" . }}
- --metrics_port={{ include "outrigger.metricsPort" . }}
- {{ print "--host=" .Values.listenAddress | toJson }}
- --reconnect_timeout={{ int .Values.reconnectTimeout }}
{{- if .Values.rdma.resource }}
- --rdma_tcp=rdma
{{- end }}
{{- with .Values.output.url }}
{{- include "outrigger.literalArgs" (list (print "--checkpoint_url=" .)) }}
{{- end }}
{{- end }}

{{/* The fields of a pod's spec that all roles have. `role` is the values of the trainers, the pservers or the servers. */}}
{{- define "outrigger.podFields" -}}
{{- $values := .root.Values -}}
restartPolicy: {{ .restartPolicy | default "Never" }}
# A trainer needs up to 25 s for its checkpoint.
terminationGracePeriodSeconds: 30
enableServiceLinks: false
automountServiceAccountToken: false
serviceAccountName: {{ toJson $values.serviceAccountName }}
priorityClassName: {{ toJson $values.priorityClassName }}
securityContext: {{ toJson $values.podSecurityContext }}
nodeSelector: {{ toJson .role.nodeSelector }}
{{- with $values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with .role.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The fields of the container that all roles have. */}}
{{- define "outrigger.basicContainerFields" -}}
{{- $values := .root.Values -}}
name: outrigger
image: {{ toJson $values.image }}
imagePullPolicy: {{ $values.imagePullPolicy }}
# The last line of a failed process's log is its cause.
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{ toJson $values.securityContext }}
resources: {{ toJson .resources }}
env:
  - name: OUTRIGGER_TOKEN
    valueFrom:
      secretKeyRef:
        name: {{ $values.tokenSecret | default (print .root.Release.Name "-token") | toJson }}
        key: token
  {{- range $values.env }}
  - {{ toJson . }}
  {{- end }}
{{- with $values.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The fields of the container that pservers and trainers have. */}}
{{- define "outrigger.containerFields" -}}
{{- $values := .root.Values }}
{{- $resources := deepCopy .role.resources }}
{{- if .role.gpus }}
{{- $resources = merge $resources (dict "limits" (dict .role.gpuResource (int .role.gpus))) }}
{{- end }}
{{- with $values.rdma.resource }}
{{- $resources = merge $resources (dict "limits" (dict . (int $values.rdma.count))) }}
{{- end }}
{{- $probe := list "bash" "/etc/outrigger/probe.sh" (include "outrigger.metricsPort" .) -}}
{{- $probePeriod := div $values.frozenTimeout 3 -}}
{{ include "outrigger.basicContainerFields" (dict "root" .root "resources" $resources) }}
startupProbe:
  exec: {command: {{ toJson $probe }}}
  periodSeconds: 2
  timeoutSeconds: {{ $probePeriod }}
  failureThreshold: {{ div $values.reconnectTimeout 2 | add1 }}
livenessProbe:
  exec: {command: {{ toJson $probe }}}
  periodSeconds: {{ $probePeriod }}
  timeoutSeconds: {{ $probePeriod }}
  failureThreshold: 3
  # A frozen process does not act on SIGTERM.
  terminationGracePeriodSeconds: 1
{{- end }}

{{- define "outrigger.sharedMounts" -}}
- {name: config, mountPath: /etc/outrigger, readOnly: true}
- {name: tmp, mountPath: /tmp}
{{- range .Values.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "outrigger.sharedVolumes" -}}
- {name: config, configMap: {name: {{ .Release.Name }}-config}}
- {name: tmp, emptyDir: {}}
{{- range .Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
