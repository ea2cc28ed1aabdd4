{{- if (.Values.probe).enabled }}
{{- $name := printf "%s-probe" (include "allot.name" .) }}
{{- $probe := .Values.probe }}
{{- $ownAuthority := and .Values.tlsSecretName $probe.caKey }}
{{- if not $probe.tokenSecretName }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "allot.labels" . | nindent 4 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $kept | quote }}
---
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  labels: {{- include "allot.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "allot.probeSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "allot.probeSelector" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        {{- if not (include "allot.onOpenShift" .) }}
        runAsUser: 7700
        runAsGroup: 7700
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson $probe.nodeSelector }}
      tolerations: {{ toJson $probe.tolerations }}
      containers:
        - name: probe
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - allot
            - probe
            - --node=$(NODE)
            - --advertise=$(POD_IP)
            - --every={{ $probe.every | default "1h" }}
            - --most-bytes={{ $probe.mostBytes | default "32Mi" }}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: ALLOT_TOKEN, valueFrom: {secretKeyRef: {name: {{ include "allot.probeSecret" . }}, key: token}}}
            - name: ALLOT_URL
              value: {{ $probe.serverUrl | default (include "allot.url" .) | quote }}
            {{- if include "allot.makesCertificate" . }}
            - {name: ALLOT_FINGERPRINT, valueFrom: {secretKeyRef: {name: {{ include "allot.tlsSecret" . }}, key: fingerprint}}}
            {{- end }}
            {{- if $ownAuthority }}
            - {name: ALLOT_CA_FILE, value: /etc/allot/authority/ca.crt}
            {{- end }}
          ports: [{name: probe, containerPort: 7701}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{ toJson $probe.resources }}
          volumeMounts:
            {{- if $ownAuthority }}
            - {name: authority, mountPath: /etc/allot/authority, readOnly: true}
            {{- end }}
            {{- range $probe.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- if $ownAuthority }}
        - {name: authority, secret: {secretName: {{ .Values.tlsSecretName }}, items: [{key: {{ $probe.caKey }}, path: ca.crt}]}}
        {{- end }}
        {{- range $probe.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
