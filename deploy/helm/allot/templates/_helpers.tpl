{{- define "allot.name" -}}
{{ if contains "allot" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-allot{{ end }}
{{- end }}

{{- define "allot.selector" -}}
app.kubernetes.io/name: allot
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "allot.labels" -}}
{{ include "allot.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "allot.url" -}}
http{{ if include "allot.tlsSecret" . }}s{{ end }}://{{ include "allot.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
{{- end }}

{{- define "allot.tokenSecret" -}}
{{ .Values.tokenSecretName | default (printf "%s-token" (include "allot.name" .)) }}
{{- end }}

{{- define "allot.probeSelector" -}}
app.kubernetes.io/name: allot-probe
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "allot.probeSecret" -}}
{{ .Values.probe.tokenSecretName | default (printf "%s-probe" (include "allot.name" .)) }}
{{- end }}

{{- define "allot.tlsSecret" -}}
{{ if .Values.tlsSecretName }}{{ .Values.tlsSecretName }}{{ else if not .Values.plainHttp }}{{ include "allot.name" . }}-tls{{ end }}
{{- end }}

{{- define "allot.makesCertificate" -}}
{{ if not (or .Values.tlsSecretName .Values.plainHttp) }}yes{{ end }}
{{- end }}

{{/* OpenShift gives each namespace its own uids, and refuses a pod that names another. */}}
{{- define "allot.onOpenShift" -}}
{{- if or .Values.openShift (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}true{{ end -}}
{{- end }}
