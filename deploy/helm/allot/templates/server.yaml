{{- $name := include "allot.name" . }}
{{- $postgres := .Values.postgres.secretName }}
{{- $probes := (.Values.probe).enabled }}
{{- $tls := include "allot.tlsSecret" . }}
{{- $mesos := .Values.mesos | default dict }}
{{- $monitoring := .Values.monitoring | default dict }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "allot.labels" . | nindent 4 }}
spec:
  replicas: {{ if $postgres }}{{ .Values.postgres.replicas }}{{ else }}1{{ end }}
  # An SQLite file takes one server at a time. Jobs run on while there is none.
  strategy: {type: {{ if $postgres }}RollingUpdate{{ else }}Recreate{{ end }}}
  selector:
    matchLabels: {{- include "allot.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "allot.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      # A Service named allot would otherwise set variables that begin with ALLOT_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        {{- if not (include "allot.onOpenShift" .) }}
        runAsUser: 7700
        runAsGroup: 7700
        fsGroup: 7700
        {{- end }}
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "allot.selector" . | nindent 14 }}
      containers:
        - name: server
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - allot
            - serve
            - --executor=kubernetes
            - --listen=0.0.0.0:7700
            - --pod-ip=$(POD_IP)
            - --config=/etc/allot/config/cluster.yaml
            - --token-file=/etc/allot/token/token
            - --job-url={{ .Values.jobUrl | default (include "allot.url" .) }}
            - --planners={{ .Values.planners | default 1 }}
            {{- if $mesos.enabled }}
            - --mesos-listen=0.0.0.0:5050
            - --mesos-order={{ $mesos.order }}
            - --mesos-offer-timeout={{ $mesos.offerTimeout }}
            {{- end }}
            {{- if $probes }}
            - --probe-token-file=/etc/allot/probe/token
            {{- end }}
            {{- with $monitoring.prometheusUrl }}
            - {{ printf "--prometheus=%s" . | quote }}
            {{- end }}
            {{- with $monitoring.prometheusTokenFile }}
            - {{ printf "--prometheus-token-file=%s" . | quote }}
            {{- end }}
            {{- if $monitoring.tokenSecretName }}
            - --metrics-token-file=/etc/allot/metrics/token
            {{- end }}
            {{- if .Values.prune }}
            - --prune
            {{- end }}
            {{- if $tls }}
            - --tls-cert=/etc/allot/tls/tls.crt
            - --tls-key=/etc/allot/tls/tls.key
            {{- else }}
            - --plain-http
            {{- end }}
            {{- if include "allot.makesCertificate" . }}
            - --tls-pin
            {{- end }}
          env:
            - {name: ALLOT_HOME, value: /var/lib/allot/home}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- if $postgres }}
            - {name: ALLOT_DATABASE, valueFrom: {secretKeyRef: {name: {{ $postgres }}, key: {{ .Values.postgres.secretKey }}}}}
            {{- end }}
            {{- with $monitoring.prometheusSecretName }}
            - {name: ALLOT_PROMETHEUS, valueFrom: {secretKeyRef: {name: {{ . }}, key: url}}}
            {{- end }}
          ports:
            - {name: api, containerPort: 7700}
            {{- if $mesos.enabled }}
            - {name: mesos, containerPort: 5050}
            {{- end }}
          readinessProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ if $tls }}HTTPS{{ else }}HTTP{{ end }}}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 5
          # A standby passes requests on, so one over HTTP would have it killed for its leader's faults.
          livenessProbe:
            tcpSocket: {port: api}
            periodSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/allot}
            - {name: scratch, mountPath: /tmp}
            - {name: config, mountPath: /etc/allot/config, readOnly: true}
            - {name: token, mountPath: /etc/allot/token, readOnly: true}
            {{- if $probes }}
            - {name: probe, mountPath: /etc/allot/probe, readOnly: true}
            {{- end }}
            {{- if $tls }}
            - {name: tls, mountPath: /etc/allot/tls, readOnly: true}
            {{- end }}
            {{- if $monitoring.tokenSecretName }}
            - {name: metrics, mountPath: /etc/allot/metrics, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- if $postgres }}
        - {name: state, emptyDir: {}}
        {{- else }}
        - {name: state, persistentVolumeClaim: {claimName: {{ .Values.storage.existingClaim | default $name }}}}
        {{- end }}
        - {name: scratch, emptyDir: {}}
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: token, secret: {secretName: {{ include "allot.tokenSecret" . }}}}
        {{- if $probes }}
        - {name: probe, secret: {secretName: {{ include "allot.probeSecret" . }}}}
        {{- end }}
        {{- with $tls }}
        - {name: tls, secret: {secretName: {{ . }}}}
        {{- end }}
        {{- with $monitoring.tokenSecretName }}
        - {name: metrics, secret: {secretName: {{ . }}}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "allot.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "allot.selector" . | nindent 4 }}
  ports:
    - {name: api, port: {{ .Values.service.port }}, targetPort: api}
    {{- if $mesos.enabled }}
    - {name: mesos, port: 5050, targetPort: mesos}
    {{- end }}
