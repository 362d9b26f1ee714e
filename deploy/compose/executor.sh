#!/bin/sh
# Replicas are all alike, so each takes the first host's key that no other has locked.
set -eu

for key in /srv/podyard/keys/*/*.nk; do
    exec 9<"$key"
    if flock --nonblock 9; then
        PODYARD_CREDS=$key exec podyard executor --name "$(basename "$key" .nk)" \
            --address "$(hostname -i | cut -d ' ' -f 1)" --dir /srv/podyard/state "$@"
    fi
done
echo "every host's key is in use; start the cluster with a larger HOSTS" >&2
exit 1
