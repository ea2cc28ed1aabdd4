apiVersion: v2
name: allot
description: A GPU and CPU job scheduler for ML teams
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
