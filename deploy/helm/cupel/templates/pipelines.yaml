{{- range $key, $own := .Values.pipelines }}
{{- $name := printf "%s-%s" (include "cupel.name" $) $key }}
{{- if gt (len $name) 52 }}
{{- fail (printf "pipelines.%s: the CronJob's name, %s, is longer than the 52 characters that Kubernetes allows" $key $name) }}
{{- end }}
{{- /* Key by key, because a merge would not let 0, false or an empty list override a default. */}}
{{- $settings := deepCopy $.Values.pipelineDefaults }}
{{- range $setting, $value := $own }}
{{- $_ := set $settings $setting $value }}
{{- end }}
{{- $cluster := dict "name" "CUPEL_CLUSTER" "value" (printf "%s:50050" (include "cupel.scheduler" $)) }}
{{- $job := dict "name" "JOB_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.labels['batch.kubernetes.io/job-name']")) }}
{{- $mount := dict "name" "pipeline" "mountPath" "/etc/cupel/pipeline" "readOnly" true }}
{{- $extra := dict "env" (concat (list $cluster $job) $settings.env) "envFrom" $settings.envFrom "volumeMounts" (list $mount) }}
{{- $pod := dict "root" $ "component" "pipeline" "settings" $settings "extra" $extra }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" $ | nindent 4 }}
data:
  {{- dict "pipeline.yaml" $settings.file | toYaml | nindent 2 }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" $ | nindent 4 }}
spec:
  schedule: {{ $settings.schedule | quote }}
  timeZone: {{ $settings.timeZone | quote }}
  suspend: {{ $settings.suspend }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: {{ $settings.retries | int }}
      activeDeadlineSeconds: {{ $settings.deadlineSeconds | int }}
      podFailurePolicy:
        rules:
          # An eviction is no fault of the run, so it uses up no retry.
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
          # A mistake, a critical alert and a gate would only come again.
          - action: FailJob
            onExitCodes: {containerName: run, operator: In, values: [2, 3, 4]}
      template:
        metadata:
          {{- include "cupel.podMetadata" $pod | nindent 10 }}
        spec:
          {{- include "cupel.podSpec" $pod | nindent 10 }}
          restartPolicy: Never
          containers:
            - name: run
              args:
                - run
                - /etc/cupel/pipeline/pipeline.yaml
                # A Job's retries share its name, so a retry after the commit repeats that run's exit code.
                - --run-id=$(JOB_NAME)
                {{- range $settings.args }}
                - {{ quote . }}
                {{- end }}
              {{- include "cupel.container" $pod | nindent 14 }}
          volumes:
            {{- include "cupel.volumes" $pod | nindent 12 }}
            - name: pipeline
              configMap: {name: {{ $name }}}
{{- end }}
