{{- $pod := dict "root" . "component" "executor" "settings" .Values.executor "extra" .Values.storage -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "cupel.name" . }}-executor
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" . | nindent 4 }}
    app.kubernetes.io/component: executor
spec:
  {{- /* With a count here, every upgrade would undo the autoscaler's. */}}
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.executor.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "cupel.selector" . | nindent 6 }}
      app.kubernetes.io/component: executor
  template:
    metadata:
      {{- include "cupel.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "cupel.podSpec" $pod | nindent 6 }}
      serviceAccountName: {{ include "cupel.serviceAccount" . }}
      terminationGracePeriodSeconds: {{ .Values.executor.drainSeconds }}
      containers:
        - name: executor
          args:
            - executor
            - --scheduler={{ include "cupel.scheduler" . }}:50050
            - --listen=0.0.0.0:50051
            - --http=0.0.0.0:8080
            - --cores={{ include "cupel.cores" . }}
            - --memory={{ include "cupel.memory" . }}MiB
          ports:
            - {name: shuffle, containerPort: 50051}
            - {name: http, containerPort: 8080}
          {{- include "cupel.container" $pod | nindent 10 }}
          {{- include "cupel.probes" . | nindent 10 }}
      volumes:
        {{- include "cupel.volumes" $pod | nindent 8 }}
        {{- with .Values.storage.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
# The scheduler has no budget: with one replica, any would block its node's drain for good.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "cupel.name" . }}-executor
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.executor.maxUnavailable }}
  # No executor is ready while the scheduler is away, and none has work to lose then.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "cupel.selector" . | nindent 6 }}
      app.kubernetes.io/component: executor
