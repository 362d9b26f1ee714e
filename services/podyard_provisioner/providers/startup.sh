#!/bin/bash
# The start-up script of a Cloud TPU VM; see docs/deployment.md. It runs as root at every boot.
#
# Instance metadata:
#   podyard-token           a join token for a pod that has the TPU's name
#   podyard-release         a tar file, at gs:// or https://, with the wheel and requirements.lock
#   podyard-release-sha256  its checksum, without which nothing of it is unpacked or run
#   podyard-flags           more flags for the executor; optional
#
# Jobs can read the metadata, but the token is used up once the pod's hosts have joined.
set -euo pipefail

metadata() {
    curl --silent --show-error --fail --retry 5 --noproxy '*' --header 'Metadata-Flavor: Google' \
        "http://${GCE_METADATA_IP:-metadata.google.internal}/computeMetadata/v1/instance/$1"
}

root=${DESTDIR:-}
token=$(metadata attributes/podyard-token)
release=$(metadata attributes/podyard-release)
sha256=$(metadata attributes/podyard-release-sha256)
read -ra flags <<<"$(metadata attributes/podyard-flags 2>/dev/null)"
tpu=$(metadata attributes/instance-id)
worker=$(metadata attributes/agent-worker-number)
address=$(metadata network-interfaces/0/ip)

if [ "$(cat "$root/opt/podyard/release" 2>/dev/null)" != "$sha256" ]; then
    files=$(mktemp --directory)
    trap 'rm -rf "$files"' EXIT
    case $release in
        gs://*) gcloud storage cp "$release" "$files/release.tar" ;;
        *) curl --silent --show-error --fail --retry 5 --location --output "$files/release.tar" \
            --url "$release" ;;
    esac
    if ! echo "$sha256  $files/release.tar" | sha256sum --check --status; then
        echo "$release does not have the checksum $sha256, so it is not installed" >&2
        exit 1
    fi
    tar --extract --no-same-owner --no-overwrite-dir --file "$files/release.tar" -C "$files"
    python3 -m pip install --quiet --target "$files/uv" uv==0.13.15
    PATH=$PATH:$files/uv/bin
    # The image's Python may be older than 3.11, and one in root's home is out of the jobs' reach.
    UV_PYTHON_INSTALL_DIR=$root/opt/podyard-python uv venv --clear --python 3.11 "$root/opt/podyard"
    wheels=("$files"/podyard-*.whl)
    uv pip install --python "$root/opt/podyard" --compile-bytecode \
        --constraint "$files/requirements.lock" "${wheels[0]}[tpu]"
    echo "$sha256" >"$root/opt/podyard/release"
fi

# Left by another user, these would keep libtpu from starting.
rm -rf "$root/tmp/libtpu_lockfile" "$root/tmp/tpu_logs"

# With transparent huge pages libtpu starts and stops sooner, on v5e and later. A boot resets them.
echo always >"$root/sys/kernel/mm/transparent_hugepage/enabled" ||
    echo "cannot turn on transparent huge pages; going on without them" >&2

# Prometheus scrapes the executor over the network.
printf '[Service]\nEnvironment=HTTP_HOST=%s\n' "$address" |
    install -D --mode 644 /dev/stdin "$root/etc/systemd/system/podyard-executor.service.d/http.conf"

# The cluster may be out of reach for a while, and a join that is cut short costs the token nothing.
for _ in {1..30}; do
    PODYARD_TOKEN=$token "$root/opt/podyard/bin/podyard" join \
        --name "$tpu-$worker" --address "$address" "${flags[@]}" && exit
    sleep 10
done
exit 1
