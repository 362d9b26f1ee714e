#!/bin/bash
# The start-up script of each host of a provisioned TPU. It runs as root at every boot.
#
# Jobs can read the instance's metadata, and may be able to write where the release is kept. So
# nothing of a release is unpacked or run unless it has the checksum that the provisioner gave.
set -euo pipefail

metadata() {
    curl --silent --show-error --fail --retry 5 --noproxy '*' --header 'Metadata-Flavor: Google' \
        "http://${GCE_METADATA_IP:-metadata.google.internal}/computeMetadata/v1/instance/$1"
}

root=${DESTDIR:-}
url=$(metadata attributes/podyard-url)
release=$(metadata attributes/podyard-release)
sha256=$(metadata attributes/podyard-release-sha256)
flags=$(metadata attributes/podyard-flags)
pod=$(metadata attributes/podyard-pod)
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
    tar --extract --no-same-owner --file "$files/release.tar" --directory "$files"
    python3 -m pip install --quiet --target "$files/uv" uv==0.13.15
    PATH=$PATH:$files/uv/bin
    # The image's Python may be older than 3.11, and one in root's home is out of the jobs' reach.
    UV_PYTHON_INSTALL_DIR=$root/opt/podyard-python uv venv --clear --python 3.11 "$root/opt/podyard"
    wheels=("$files"/podyard-*.whl)
    uv pip install --python "$root/opt/podyard" --compile-bytecode \
        --constraint "$files/requirements.lock" "${wheels[0]}[tpu]"
    install -D --mode 644 --target-directory "$root/etc/systemd/system" \
        "$files/podyard-executor.service"
    echo "$sha256" >"$root/opt/podyard/release"
fi

id podyard-jobs &>/dev/null || useradd --system --create-home podyard-jobs
# Left by another user, these would keep libtpu from starting.
rm -rf "$root/tmp/libtpu_lockfile" "$root/tmp/tpu_logs"

install --directory --mode 700 "$root/etc/podyard"
cat >"$root/etc/podyard/podyard.env" <<END
PODYARD_URL=$url
NAME=$pod-$worker
ADDRESS=$address
HTTP_HOST=$address
FLAGS=$flags
END

systemctl daemon-reload
systemctl enable podyard-executor
systemctl restart podyard-executor
