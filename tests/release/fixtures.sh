#!/usr/bin/env bash
# Starts the local cluster with this checkout, and runs store_fixtures.py there.
set -euo pipefail
cd "$(dirname "$0")/../.."
CLUSTER=tests/cluster/cluster.sh
folder=tests/fixtures/$(.venv/bin/latbench --version)
if [[ -e $folder ]]; then
  echo "fixtures.sh: $folder exists. If that version is released, raise the version. Otherwise delete the folder." >&2
  exit 2
fi
trap '"$CLUSTER" down' EXIT

env -u E2E_KUBECONFIG tests/cluster/run.sh up >/dev/null
"$CLUSTER" exec env E2E_IMAGE=latbench:dev PYTHONPATH=tests .venv/bin/python -m release.store_fixtures
