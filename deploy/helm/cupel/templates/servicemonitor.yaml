{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "cupel.scheduler" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "cupel.selector" . | nindent 6 }}
      app.kubernetes.io/component: scheduler
  endpoints:
    - {port: http, path: /metrics}
{{- end }}
