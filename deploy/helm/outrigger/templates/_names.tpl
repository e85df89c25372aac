{{/* The labels of every object of the release, apart from the servers. */}}
{{- define "outrigger.labels" -}}
app.kubernetes.io/name: outrigger
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* checks.yaml compares an upgrade's numbers with these annotations. */}}
{{- define "outrigger.numbers" -}}
outrigger/pservers: {{ .Values.pservers.count | int | quote }}
outrigger/ranks: {{ .Values.ranks | int | quote }}
{{- end }}

{{- define "outrigger.port" }}7164{{ end }}
{{- define "outrigger.metricsPort" }}9164{{ end }}
{{- define "outrigger.workers" }}{{ .Values.trainers.workers | default .Values.ranks | int }}{{ end }}

{{/* The value of --pservers. The names stay the same when pods or Jobs are replaced. */}}
{{- define "outrigger.pserverList" }}
{{- range $index := until (int .Values.pservers.count) }}
{{- if $index }},{{ end }}{{ $.Release.Name }}-pserver-{{ $index }}.{{ $.Release.Name }}.{{ $.Release.Namespace }}.svc
{{- end }}
{{- end }}

{{/*
A Job's pod template cannot change. So each Job's name has a digest of the values that shape its
pods, and an upgrade replaces exactly the Jobs whose digest has changed.
*/}}
{{- define "outrigger.pserverDigest" }}
{{- $values := omit .Values "trainers" "data" "model" "output" "serve" }}
{{- list .Chart.Version $values .Values.output.url | toJson | sha256sum | trunc 8 }}
{{- end }}

{{- define "outrigger.trainerDigest" }}
{{- list .Chart.Version (omit .Values "serve") | toJson | sha256sum | trunc 8 }}
{{- end }}
