#!/bin/sh
# install.sh SOURCE HOME BIN: installs ledgerprobe in an environment of its own, with its command in BIN.
set -eu

# Engine images lack ensurepip, and NVIDIA's constrain pip to the engine's versions.
python3 -m venv --without-pip "$2"
PIP_CONSTRAINT=/dev/null python3 -m pip --python "$2/bin/python" install --no-cache-dir "$1"
ln -s "$2/bin/ledgerprobe" "$3/ledgerprobe"
"$3/ledgerprobe" --version
