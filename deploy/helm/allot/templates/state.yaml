{{- $name := include "allot.name" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "allot.labels" . | nindent 4 }}
data:
  cluster.yaml: {{ toYaml .Values.cluster | quote }}
{{- if not .Values.tokenSecretName }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "allot.tokenSecret" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "allot.tokenSecret" . }}
  labels: {{- include "allot.labels" . | nindent 4 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $kept | quote }}
{{- end }}
{{- if not (or .Values.postgres.secretName .Values.storage.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{- include "allot.labels" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ .Values.storage.size }}}}
  {{- with .Values.storage.className }}
  storageClassName: {{ . }}
  {{- end }}
{{- end }}
