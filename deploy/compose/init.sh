#!/bin/sh
# Makes the cluster's keys, and Grafana's password. It keeps those that exist.
set -eu

# shellcheck disable=SC2046 # Each name is a word of its own.
podyard access init --servers nats --listen 0.0.0.0 --hosts $(seq -f host-%g 0 $((HOSTS - 1)))

password=/srv/podyard/grafana/password
[ -s "$password" ] || python -c 'import secrets; print(secrets.token_urlsafe(18))' >"$password"
