apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "convoy.labels" . | nindent 4 }}
data:
  director.yaml: {{ toYaml .Values.config | quote }}
  {{- range $name, $text := .Values.files }}
  {{ $name | quote }}: {{ $text | quote }}
  {{- end }}
