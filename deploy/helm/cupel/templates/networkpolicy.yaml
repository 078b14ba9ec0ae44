{{- with .Values.networkPolicy }}
{{- if .enabled -}}
# Nothing connects to a pipeline's pod. A kubelet's probes are exempt from policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "cupel.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "cupel.selector" $ | nindent 6 }}
  {{- if .egress }}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - ports: [{port: 50050}]
      to:
        - podSelector:
            matchLabels:
              {{- include "cupel.selector" $ | nindent 14 }}
              app.kubernetes.io/component: scheduler
    - ports: [{port: 50051}]
      to:
        - podSelector:
            matchLabels:
              {{- include "cupel.selector" $ | nindent 14 }}
              app.kubernetes.io/component: executor
    {{- toYaml .egress | nindent 4 }}
  {{- else }}
  policyTypes: [Ingress]
  {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "cupel.scheduler" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "cupel.selector" $ | nindent 6 }}
      app.kubernetes.io/component: scheduler
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50050}]
      from:
        - podSelector:
            matchLabels:
              {{- include "cupel.selector" $ | nindent 14 }}
        {{- with .clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- /* A rule with an empty list of peers would admit everyone. */}}
    {{- with .observers }}
    - ports: [{port: 8080}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "cupel.name" $ }}-executor
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "cupel.selector" $ | nindent 6 }}
      app.kubernetes.io/component: executor
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}]
      from:
        {{- range list "scheduler" "executor" }}
        - podSelector:
            matchLabels:
              {{- include "cupel.selector" $ | nindent 14 }}
              app.kubernetes.io/component: {{ . }}
        {{- end }}
{{- end }}
{{- end }}
