apiVersion: v1
kind: Service
metadata:
  name: {{ include "onceward.name" . }}
  {{- include "onceward.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "onceward.selector" . | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
---
# A Service of its own, so that a LoadBalancer never publishes the admin port.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "onceward.name" . }}-admin
  {{- include "onceward.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # A pod that is waiting for Redis, or draining, has the metrics that matter most.
  publishNotReadyAddresses: true
  selector:
    {{- include "onceward.selector" . | nindent 4 }}
  ports:
    - { name: admin, port: 8081, targetPort: admin }
