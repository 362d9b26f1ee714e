#!/bin/bash
# The start-up script of a Cloud TPU VM; see docs/deployment.md. It runs as root at every boot.
#
# Instance metadata:
#   podyard-url      the cluster's URL
#   podyard-release  a gs:// folder with the wheel, requirements.lock and podyard-executor.service
#
# Jobs can read the metadata and the bucket, so the host's key is in neither. The executor tries
# again until the key has been copied to /etc/podyard/key.
set -euo pipefail

metadata() {
    curl --silent --show-error --fail --retry 5 --noproxy '*' --header 'Metadata-Flavor: Google' \
        "http://${GCE_METADATA_IP:-metadata.google.internal}/computeMetadata/v1/instance/$1"
}

root=${DESTDIR:-}
url=$(metadata attributes/podyard-url)
release=$(metadata attributes/podyard-release)
tpu=$(metadata attributes/instance-id)
worker=$(metadata attributes/agent-worker-number)
address=$(metadata network-interfaces/0/ip)

if [ "$(cat "$root/opt/podyard/release" 2>/dev/null)" != "$release" ]; then
    files=$(mktemp --directory)
    trap 'rm -rf "$files"' EXIT
    gcloud storage cp "${release%/}/*" "$files"
    python3 -m pip install --quiet --target "$files/uv" uv==0.13.15
    PATH=$PATH:$files/uv/bin
    # The image's Python may be older than 3.11, and one in root's home is out of the jobs' reach.
    UV_PYTHON_INSTALL_DIR=$root/opt/podyard-python uv venv --clear --python 3.11 "$root/opt/podyard"
    wheels=("$files"/podyard-*.whl)
    uv pip install --python "$root/opt/podyard" --compile-bytecode \
        --constraint "$files/requirements.lock" "${wheels[0]}[tpu]" gcsfs
    install -D --mode 644 --target-directory "$root/etc/systemd/system" \
        "$files/podyard-executor.service"
    echo "$release" >"$root/opt/podyard/release"
fi

id podyard-jobs &>/dev/null || useradd --system --create-home podyard-jobs
# Left by another user, these would keep libtpu from starting.
rm -rf "$root/tmp/libtpu_lockfile" "$root/tmp/tpu_logs"

install --directory --mode 700 "$root/etc/podyard"
cat >"$root/etc/podyard/podyard.env" <<END
PODYARD_URL=$url
PODYARD_CREDS=/etc/podyard/key/$tpu-$worker.nk
NAME=$tpu-$worker
ADDRESS=$address
HTTP_HOST=$address
END

systemctl daemon-reload
systemctl enable podyard-executor
systemctl restart podyard-executor
