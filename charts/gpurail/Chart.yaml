apiVersion: v2
name: gpurail
description: The link driver, which gives a pod the NICs that belong to its GPUs.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
