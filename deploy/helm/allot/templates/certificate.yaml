{{- if include "allot.makesCertificate" . }}
{{- $name := include "allot.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "allot.tlsSecret" .)).data }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ include "allot.tlsSecret" . }}
  labels: {{- include "allot.labels" . | nindent 4 }}
{{- if $kept }}
data: {{ toJson $kept }}
{{- else }}
{{- $hosts := list $name (printf "%s.%s" $name .Release.Namespace) (printf "%s.%s.svc" $name .Release.Namespace) "localhost" }}
{{- $made := genSelfSignedCert $name (list "127.0.0.1") $hosts 3650 }}
data:
  tls.crt: {{ b64enc $made.Cert }}
  tls.key: {{ b64enc $made.Key }}
  fingerprint: {{ regexReplaceAll "-----[A-Z ]+-----|\\s" $made.Cert "" | b64dec | sha256sum | b64enc }}
{{- end }}
{{- end }}
