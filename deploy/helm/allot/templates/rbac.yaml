{{- $name := include "allot.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "allot.labels" . | nindent 4 }}
---
# What fit depends on, anywhere in the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "allot.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods, namespaces, persistentvolumeclaims, persistentvolumes, limitranges], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices, deviceclasses, resourceclaims], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, csistoragecapacities], verbs: [list, watch]}
  - {apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh], resources: [podgroups], verbs: [list, watch]}
  # What they really use.
  - {apiGroups: [metrics.k8s.io], resources: [nodes, pods], verbs: [list]}
  # To promise a local volume to a claim.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [patch]}
  # To tell a pod that its namespace has no workspace.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if .Values.readRotatedLogs }}
  - {apiGroups: [""], resources: [nodes/proxy], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "allot.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
---
# A Lease shows a server on a copy of the database that this one is running.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-lease
  labels: {{- include "allot.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch]}
  {{- $grows := .Values.autoscaling }}
  {{- range dig "allocations" list .Values.cluster }}{{ if .node_pools }}{{ $grows = true }}{{ end }}{{ end }}
  {{- if $grows }}
  # For the placeholders that ask an autoscaler for nodes.
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-lease
  labels: {{- include "allot.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-lease}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
---
# Bound only in the workspaces' namespaces. It can read no Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-workspace
  labels: {{- include "allot.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/binding, secrets], verbs: [create]}
  - {apiGroups: [""], resources: [pods/status, persistentvolumeclaims], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [create, patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # To reach notebooks, and to warn a job of its time limit.
  - {apiGroups: [""], resources: [pods/portforward, pods/exec, pods/attach], verbs: [get, create]}
  - {apiGroups: [""], resources: [events, resourcequotas], verbs: [list]}
{{- $workspaces := dig "kubernetes" "workspaces" dict .Values.cluster }}
{{- $namespaces := .Values.extraNamespaces }}
{{- if not (hasKey $workspaces "default") }}{{ $namespaces = append $namespaces "default" }}{{ end }}
{{- range $workspaces }}{{ $namespaces = append $namespaces (required "each of cluster.kubernetes.workspaces needs a namespace" .namespace) }}{{ end }}
{{- range uniq $namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-workspace
  namespace: {{ . | quote }}
  labels: {{- include "allot.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-workspace}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}]
{{- end }}
