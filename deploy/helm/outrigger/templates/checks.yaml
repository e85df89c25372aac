{{- /* Refuses values that the schema cannot judge. This template makes no object. */}}
{{- $name := .Release.Name }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" $name) }}
{{- fail "the release's name becomes part of host names, so it must begin with a letter, and have at most 40 letters, digits and dashes" }}
{{- end }}
{{- if gt (int .Values.trainers.workers) (int .Values.ranks) }}
{{- fail (printf "a job of %d ranks cannot have %d workers; lower trainers.workers" (int .Values.ranks) (int .Values.trainers.workers)) }}
{{- end }}
{{- if not (or .Values.output.claim .Values.output.url) }}
{{- fail "the model would be lost with its pod; set output.claim or output.url" }}
{{- end }}
{{- if and (eq .Values.pservers.volume.kind "emptyDir") (not .Values.output.url) }}
{{- fail "with pservers.volume.kind=emptyDir, all checkpoints can be lost at once; set output.url" }}
{{- end }}

{{- /* The first pserver's claim outlasts the release, and so also guards a new installation. */}}
{{- $config := lookup "v1" "ConfigMap" .Release.Namespace (print $name "-config") }}
{{- $claim := lookup "v1" "PersistentVolumeClaim" .Release.Namespace (print $name "-pserver-0") }}
{{- $earlier := dig "metadata" "annotations" (dict) ($config | default $claim) }}
{{- $ranks := get $earlier "outrigger/ranks" | default .Values.ranks | int }}
{{- if ne $ranks (int .Values.ranks) }}
{{- fail (printf "the job %s has %d ranks, and that number cannot change to %d; keep it, or install a new job under another name" $name $ranks (int .Values.ranks)) }}
{{- end }}
{{- /* The last pserver's shard has its second copy on the first. That of the one before is on the last. */}}
{{- $pservers := get $earlier "outrigger/pservers" | default .Values.pservers.count | int }}
{{- if and (lt (add1 .Values.pservers.count) $pservers) (not .Values.output.url) }}
{{- fail (printf "the job %s has %d pservers, and %d would not hold a copy of every shard; remove one pserver at a time, and let the job train in between" $name $pservers (int .Values.pservers.count)) }}
{{- end }}

{{- /* New trainers would wait for pservers that have left. */}}
{{- $digest := include "outrigger.trainerDigest" . }}
{{- range (lookup "batch/v1" "Job" .Release.Namespace "").items }}
{{- $isOwn := eq (dig "metadata" "labels" "app.kubernetes.io/instance" "" .) $name }}
{{- $isOld := ne .metadata.name (print $name "-trainer-" $digest) }}
{{- if and $isOwn $isOld (hasPrefix (print $name "-trainer-") .metadata.name) (dig "status" "completionTime" "" .) }}
{{- fail (printf "the job %s has finished, so its values cannot change; install a new job under another name" $name) }}
{{- end }}
{{- end }}
