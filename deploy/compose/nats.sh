#!/bin/sh
# Runs the server in the folder that `init` wrote for it.
#
# Compose's `working_dir` cannot do that. Docker makes a missing working folder as root, before
# `init` has run, and then gives the empty volume to root too.
set -eu

cd /srv/podyard/servers/nats-0
exec "$@"
