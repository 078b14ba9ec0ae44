{{- define "cupel.name" -}}
{{- ternary .Release.Name (printf "%s-cupel" .Release.Name) (contains "cupel" .Release.Name) -}}
{{- end }}

{{- define "cupel.tag" -}}
{{- .Values.image.tag | default .Chart.AppVersion -}}
{{- end }}

{{- define "cupel.selector" -}}
app.kubernetes.io/name: cupel
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "cupel.labels" -}}
{{ include "cupel.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "cupel.scheduler" -}}
{{ include "cupel.name" . }}-scheduler
{{- end }}

{{- define "cupel.serviceAccount" -}}
{{- .Values.serviceAccount.existing | default (include "cupel.name" .) -}}
{{- end }}

{{- define "cupel.cores" -}}
{{- $cpu := toString .Values.executor.resources.limits.cpu -}}
{{- divf (trimSuffix "m" $cpu) (ternary 1000 1 (hasSuffix "m" $cpu)) | ceil | int -}}
{{- end }}

{{/* An executor's budget, in MiB. */}}
{{- define "cupel.memory" -}}
{{- $limit := .Values.executor.resources.limits.memory -}}
{{- $unit := regexFind "[A-Za-z]+$" $limit -}}
{{- $bytes := mulf (trimSuffix $unit $limit) (get (dict "Mi" 1048576 "Gi" 1073741824 "M" 1e6 "G" 1e9) $unit) -}}
{{- $budget := div (mul (int64 $bytes) .Values.executor.memoryPercent) (mul 100 1048576) | int -}}
{{- $needed := mul 128 (include "cupel.cores" .) | int -}}
{{- if lt $budget $needed -}}
{{- fail (printf "executor.resources.limits.memory gives a budget of %d MiB, but the CPU limit needs %d MiB: 128 for each core" $budget $needed) -}}
{{- end -}}
{{- $budget -}}
{{- end }}

{{/*
The data of the chart's own Secret: that of the installed one, unless tls.generation has changed.
Several templates need the same answer and every call of genCA differs, so the first answer is kept among the values.
The authority's key is not stored, so nothing more can be signed with it.
*/}}
{{- define "cupel.certificates" -}}
{{- if not .Values.tls.issued -}}
  {{- $installed := lookup "v1" "Secret" .Release.Namespace (printf "%s-tls" (include "cupel.name" .)) -}}
  {{- if eq (dig "metadata" "annotations" "cupel/generation" "" $installed) (.Values.tls.generation | int | toString) -}}
    {{- $_ := set .Values.tls "issued" $installed.data -}}
  {{- else -}}
    {{- $days := int .Values.tls.days -}}
    {{- $authority := genCA "Cupel cluster authority" $days -}}
    {{- $peer := genSignedCert "cupel" nil (list "cupel") $days $authority -}}
    {{- $_ := set .Values.tls "issued" (dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $peer.Cert) "tls.key" (b64enc $peer.Key)) -}}
  {{- end -}}
{{- end -}}
{{- toYaml .Values.tls.issued -}}
{{- end }}

{{/* A pod's metadata. Takes root, component, and settings: the component's values. */}}
{{- define "cupel.podMetadata" -}}
{{- $tls := .root.Values.tls -}}
labels:
  {{- include "cupel.labels" .root | nindent 2 }}
  app.kubernetes.io/component: {{ .component }}
  {{- with .settings.podLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
annotations:
  {{- /* A process reads its certificates once, so a change has to replace the pod. */}}
  {{- if $tls.existingSecret }}
  cupel/certificates: {{ $tls.generation | int | quote }}
  {{- else }}
  cupel/certificates: {{ get (include "cupel.certificates" .root | fromYaml) "tls.crt" | sha256sum | quote }}
  {{- end }}
  {{- with .settings.podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* What every pod's spec has. Takes root and settings. */}}
{{- define "cupel.podSpec" -}}
automountServiceAccountToken: false
{{- /* The links of a Service named cupel-… would be variables among Cupel's own. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key, $value := pick .settings "nodeSelector" "tolerations" "affinity" }}
{{- with $value }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* What every container has. Takes root, settings, and extra: more env, envFrom and volumeMounts. */}}
{{- define "cupel.container" -}}
image: {{ printf "%s:%s" .root.Values.image.repository (include "cupel.tag" .root) | quote }}
imagePullPolicy: {{ .root.Values.image.pullPolicy }}
resources: {{- toYaml .settings.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
env:
  - {name: CUPEL_TLS_DIR, value: /etc/cupel/tls}
  - {name: CUPEL_CACHE_DIR, value: /tmp/cache}
  - {name: CUPEL_LOG_FORMAT, value: {{ .root.Values.logFormat }}}
  {{- with .extra.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .extra.envFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
volumeMounts:
  - {name: tls, mountPath: /etc/cupel/tls, readOnly: true}
  - {name: tmp, mountPath: /tmp}
  {{- with .extra.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "cupel.volumes" -}}
- name: tls
  secret:
    secretName: {{ .root.Values.tls.existingSecret | default (printf "%s-tls" (include "cupel.name" .root)) | quote }}
    defaultMode: 288 {{- /* 0440, which YAML's versions read differently. */}}
    {{- /* Naming the keys makes the kubelet report one that is missing. */}}
    items:
      - {key: ca.crt, path: ca.crt}
      - {key: tls.crt, path: tls.crt}
      - {key: tls.key, path: tls.key}
- name: tmp
  {{- .settings.tmpVolume | default (dict "emptyDir" dict) | toYaml | nindent 2 }}
{{- end }}

{{/* Liveness is patient: a busy process answers late, and a restart costs its work. */}}
{{- define "cupel.probes" -}}
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 3
  timeoutSeconds: 3
  failureThreshold: 5
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}
