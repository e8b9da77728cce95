#!/usr/bin/env bash
# usage: check.sh [PYTHON...]     (default: python3.11 python3.13)
# Runs the README's first command.
# Installs dist/'s wheel, and the last commit through git, as a user's pip would: with the newest dependencies, not the
# locked ones. Each must then run a benchmark far from the checkout. The unit tests run on the wheel too.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
(($#)) || set -- python3.11 python3.13
wheel=$(echo "$root"/dist/*.whl)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

echo "== make demo, in a fresh clone"
git clone --quiet "$root" clone
make -C clone demo

for python in "$@"; do
  for source in "git+file://$root" "$wheel"; do
    echo "== $("$python" --version): $source"
    "$python" -m venv --clear venv
    venv/bin/pip install --quiet --disable-pip-version-check "$source"
    venv/bin/pip check
    venv/bin/python "$root/tests/release/main_job.py" "$work/venv/bin"
  done
  venv/bin/pip install --quiet --disable-pip-version-check "$wheel[dev]"
  venv/bin/pytest --quiet -p no:cacheprovider "$root/tests/unit"
done
