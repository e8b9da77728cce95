#!/usr/bin/env bash
# usage: run.sh test|clouds [PYTEST ARGS...] | run.sh chaos [ARGS...] | run.sh scale | run.sh up
# Installs latbench, Prometheus and simulated servers on a fresh local cluster, and tests there or leaves it up.
# With E2E_KUBECONFIG and E2E_IMAGE it uses that cluster instead. It never reads the user's own kubeconfig.
set -euo pipefail
cd "$(dirname "$0")/../.."
CLUSTER=tests/cluster/cluster.sh

if [[ -n ${E2E_KUBECONFIG:-} ]]; then
  [[ $1 =~ ^(test|up)$ ]] || { echo "run.sh: $1 runs only on the local cluster; unset E2E_KUBECONFIG" >&2; exit 2; }
  : "${E2E_IMAGE:?set E2E_IMAGE to a latbench image, as NAME:TAG, that the cluster can run}"
  PROMETHEUS_IMAGE=${E2E_PROMETHEUS_IMAGE:-prom/prometheus:v2.53.0}
  on_cluster() { KUBECONFIG=$E2E_KUBECONFIG "$@"; }
else
  E2E_IMAGE=latbench:dev PROMETHEUS_IMAGE=prometheus:local
  on_cluster() { "$CLUSTER" exec "$@"; }
  "$CLUSTER" down
  "$CLUSTER" image "$E2E_IMAGE" . --quiet
  "$CLUSTER" up
  [[ $1 == up ]] || trap '"$CLUSTER" down' EXIT
fi

# The CRDs go first: the garbage collector takes up to a minute to notice a new kind.
on_cluster kubectl apply --server-side --force-conflicts -f crds
sed "s|prometheus:local|$PROMETHEUS_IMAGE|" tests/cluster/prometheus.yaml | on_cluster kubectl apply -f -
on_cluster helm upgrade --install latbench charts/latbench-operator --namespace latbench --skip-crds --wait --timeout 2m \
  --values tests/cluster/values.yaml --set "image.repository=${E2E_IMAGE%:*},image.tag=${E2E_IMAGE##*:}" >/dev/null
on_cluster kubectl rollout status --namespace latbench deployment/prometheus --timeout 2m

if [[ $1 == up ]]; then
  sed "s|latbench:dev|$E2E_IMAGE|" examples/cluster/simulated-servers.yaml | on_cluster kubectl apply -f -
  cat <<TXT

The cluster is up. Its kubectl and helm are in this shell:
  $CLUSTER exec bash
  kubectl apply -f examples/cluster/two-pools.yaml && kubectl get lb --watch
Stop it with: make cluster-down
TXT
else
  case $1 in
    test) task=(pytest tests/e2e) ;;
    clouds) task=(pytest tests/clouds) ;;
    chaos) task=(chaos) ;;
    scale) task=(bench.operator_study) ;;
  esac
  on_cluster env "E2E_IMAGE=$E2E_IMAGE" E2E_DEPLOYED=1 PYTHONPATH=tests .venv/bin/python -m "${task[@]}" "${@:2}"
fi
