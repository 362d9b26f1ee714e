"""What makes pods. `base` has the three calls that every provider answers.

`tpu` calls the Cloud TPU API, and gives each host `startup.sh`. `command` runs a site's own
programs. `local` starts executors on this machine.
"""
