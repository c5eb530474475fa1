apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "onceward.name" . }}
  {{- include "onceward.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "onceward.selector" . | nindent 6 }}
