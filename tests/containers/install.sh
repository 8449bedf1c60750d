#!/bin/bash
# Installs what the container tests need, on Debian and as root. All but Debian's packages goes into the directory $1.
set -euo pipefail
tools=$(realpath -m "$1")
mkdir -p "$tools"

command -v micromamba >/dev/null || { echo "Install micromamba first: it brings Apptainer and Python from conda-forge." >&2; exit 1; }
packages=(podman runc mmdebstrap fakeroot munge slurmctld slurmd slurm-client)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${packages[@]}"
fi
[ -x "$tools/apptainer/bin/apptainer" ] || micromamba create -q -y -p "$tools/apptainer" -c conda-forge apptainer

# A base image and a directory of wheels, so that the tests need no container registry, and a build no network.
if [ ! -e "$tools/base.tar" ]; then
    rm -rf "$tools/base"
    mmdebstrap --quiet --variant=minbase bookworm "$tools/base"
    micromamba create -q -y -p "$tools/base/opt/python" --relocate-prefix /opt/python -c conda-forge python=3.15 pip
    ln -s /opt/python/bin/python "$tools/base/usr/local/bin/python"
    tar -C "$tools/base" -cf "$tools/base.partial" .
    mv "$tools/base.partial" "$tools/base.tar"
fi
.venv/bin/pip wheel -qq --wheel-dir "$tools/wheels" --requirement containers/requirements.txt --constraint requirements.lock
