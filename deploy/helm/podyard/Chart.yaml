apiVersion: v2
name: podyard
description: Elastic JAX training on shared TPU, GPU and CPU hosts
version: 0.1.0
appVersion: 0.1.0
# An executor learns its number from the label apps.kubernetes.io/pod-index.
kubeVersion: ">=1.28.0-0"
