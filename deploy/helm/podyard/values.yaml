# See docs/kubernetes.md.

# Built from this repository's Dockerfile, and pushed to a registry of your own.
image: podyard:0.1.0
natsImage: nats:2.15.1-alpine

checkpoints:
  # Give one: a gs:// or s3:// folder, or the name of a ReadWriteMany claim.
  bucket: ""
  claim: ""

# The rest of the cluster's config file, as TOML; see docs/settings.md.
settings: ""

control:
  storage: 20Gi
  storageClass: ""
  nodeSelector: {}
  # For each of the control plane's containers.
  resources:
    requests: { cpu: 250m, memory: 512Mi }

executors:
  # The account that jobs have, as for Workload Identity.
  serviceAccount: default
  # The image's user that jobs run as.
  jobsUser: podyard

# Each pool is a group of like nodes, with one executor on each:
#
#   north:                    # a GKE TPU node pool, which is one slice
#     hosts: 4
#     nodePool: north
#     image: REGISTRY/podyard:0.1.0-tpu
#     tpu: { accelerator: tpu-v5-lite-podslice, topology: 4x4, chips: 4 }
#   gpus: { hosts: 2, gpus: 8, image: "REGISTRY/podyard:0.1.0-gpu" }
#   cpus: { hosts: 2, cpuDevices: 1 }
#
# Any pool also takes nodeSelector, tolerations, resources, env, and flags for the executor.
pools: {}
