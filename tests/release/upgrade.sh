#!/usr/bin/env bash
# usage: upgrade.sh [PYTEST ARGS...]
# Starts the local cluster with the images of the previous release and of this checkout, and runs test_upgrade.py there.
set -euo pipefail
cd "$(dirname "$0")/../.."
CLUSTER=tests/cluster/cluster.sh
PREVIOUS_VERSION=0.1.0 PREVIOUS_COMMIT=e27ddb3
previous=$(mktemp -d)
trap '"$CLUSTER" down; rm -rf "$previous"' EXIT

git archive "$PREVIOUS_COMMIT" | tar -x -C "$previous"
"$CLUSTER" down
[[ -e ${CLUSTER_DIR:-.cache/cluster}/images/tar/latbench_$PREVIOUS_VERSION.tar ]] ||
  "$CLUSTER" image "latbench:$PREVIOUS_VERSION" "$previous" --quiet
"$CLUSTER" image "latbench:$(.venv/bin/latbench --version)" . --quiet
"$CLUSTER" up
"$CLUSTER" exec env "PREVIOUS_RELEASE=$previous" "E2E_IMAGE=latbench:$PREVIOUS_VERSION" \
  .venv/bin/python -m pytest tests/release/test_upgrade.py --capture=no "$@"
