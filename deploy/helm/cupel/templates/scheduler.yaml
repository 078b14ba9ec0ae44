{{- $pod := dict "root" . "component" "scheduler" "settings" .Values.scheduler "extra" .Values.storage -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "cupel.scheduler" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" . | nindent 4 }}
    app.kubernetes.io/component: scheduler
spec:
  # Two schedulers behind one Service would each get a part of the executors.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "cupel.selector" . | nindent 6 }}
      app.kubernetes.io/component: scheduler
  template:
    metadata:
      {{- include "cupel.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "cupel.podSpec" $pod | nindent 6 }}
      serviceAccountName: {{ include "cupel.serviceAccount" . }}
      containers:
        - name: scheduler
          args:
            - scheduler
            - --listen=0.0.0.0:50050
            - --http=0.0.0.0:8080
            {{- range .Values.storage.roots }}
            - {{ printf "--root=%s" . | quote }}
            {{- end }}
          ports:
            - {name: cluster, containerPort: 50050}
            - {name: http, containerPort: 8080}
          {{- include "cupel.container" $pod | nindent 10 }}
          {{- include "cupel.probes" . | nindent 10 }}
      volumes:
        {{- include "cupel.volumes" $pod | nindent 8 }}
        {{- with .Values.storage.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "cupel.scheduler" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "cupel.labels" . | nindent 4 }}
    app.kubernetes.io/component: scheduler
spec:
  selector:
    {{- include "cupel.selector" . | nindent 4 }}
    app.kubernetes.io/component: scheduler
  ports:
    - {name: cluster, port: 50050, targetPort: cluster}
    - {name: http, port: 8080, targetPort: http}
