{{- with .Values.autoscaling }}
{{- if .enabled -}}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "cupel.name" $ }}-executor
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" $ | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ include "cupel.name" $ }}-executor
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ .scaleDownSeconds }}
  triggers:
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: http://{{ include "cupel.scheduler" $ }}.{{ $.Release.Namespace }}.svc:8080/status
        # Pending tasks alone would read 0 once the executors had taken them all, and remove those executors.
        valueLocation: active_tasks
        targetValue: {{ mul .tasksPerCore (include "cupel.cores" $) | quote }}
    {{- range .kafka }}
    - type: kafka
      metricType: AverageValue
      metadata:
        bootstrapServers: {{ .bootstrapServers | quote }}
        consumerGroup: {{ printf "cupel-%s" .pipeline | quote }}
        topic: {{ .topic | quote }}
        lagThreshold: {{ .lagPerExecutor | int64 | quote }}
        # A large partition is divided among executors, so they may outnumber the partitions.
        allowIdleConsumers: "true"
        offsetResetPolicy: earliest
      {{- with .authenticationRef }}
      authenticationRef:
        name: {{ . | quote }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
