apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-monitoring
  labels:
    {{- include "convoy.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # The metrics of a node that is not ready are the ones that say why.
  publishNotReadyAddresses: true
  selector:
    {{- include "convoy.selector" . | nindent 4 }}
  ports:
    - name: monitoring
      port: {{ .Values.monitoringPort }}
      targetPort: monitoring
