{{- if not .Values.serviceAccount.existing -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "cupel.serviceAccount" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
