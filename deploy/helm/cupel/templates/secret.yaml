{{- if not .Values.tls.existingSecret -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "cupel.name" . }}-tls
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" . | nindent 4 }}
  annotations:
    cupel/generation: {{ .Values.tls.generation | int | quote }}
type: kubernetes.io/tls
data:
  {{- include "cupel.certificates" . | nindent 2 }}
{{- end }}
