"""A host with TPU chips. `host` finds the chips and uses the other modules here.

pod                the hosts whose chips are wired into one grid
slice              the box of a pod's chips that a job runs on
topology           the sides of such a grid in chips, as in 4x4x8
accelerator type   Google's name for a kind and size of slice, as in v5litepod-16
coordinates        a host's place in its pod's grid, counted in hosts
worker id          Google's number for a host of a pod, which says nothing of its place
wrap               for each axis, whether its two ends are linked into a ring
metadata service   Google Cloud's HTTP server on each VM, which describes the VM
notice             the cloud's warning that it is about to stop the host
"""
