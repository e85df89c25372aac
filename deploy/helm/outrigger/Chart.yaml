apiVersion: v2
name: outrigger
description: One training job on parameter servers, in which a crash does not change the result
type: application
version: 0.1.0
appVersion: 0.1.0
# The trainers' Job counts failures for each index, which Kubernetes does from 1.29 on.
kubeVersion: ">=1.29.0-0"
