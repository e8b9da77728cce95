#!/usr/bin/env bash
# Builds what a release consists of into dist/: the sdist, the wheel (from that sdist) and the packaged charts.
# With IMAGE set to a repository, the operator's chart uses that image by default.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT

rm -rf dist
"${PYTHON:-python3}" -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check build
"$tools/bin/python" -m build --outdir dist . >/dev/null

if ! command -v helm >/dev/null; then
  tests/cluster/cluster.sh programs
  PATH=$PATH:${CLUSTER_TOOLS:-${CLUSTER_DIR:-.cache/cluster}/tools}/conda/bin
fi
cp -R charts "$tools/charts"
sed "s|^  repository: latbench\$|  repository: ${IMAGE:-latbench}|" charts/latbench-operator/values.yaml \
  >"$tools/charts/latbench-operator/values.yaml"
helm package "$tools"/charts/* --destination dist >/dev/null
ls dist/*
