# Copy this to .github/workflows/latency.yaml. It runs the schedule `nightly` after each push to main, and fails unless
# that run passes. It needs the account in rbac.yaml, and that account's kubeconfig in the secret LATBENCH_KUBECONFIG.
name: Latency

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions: {}

# A schedule has one run at a time.
concurrency: latency

env:
  SCHEDULE: nightly
  NAMESPACE: default

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 70
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install latbench
        env:
          # What pip should install: the URL of the wheel, or git+URL@TAG. Use the operator's version.
          PACKAGE: ${{ vars.LATBENCH_PACKAGE }}
        run: pip install "${PACKAGE:?set the repository variable LATBENCH_PACKAGE}"

      # Deploy the change here, and wait until it is ready.

      - name: Run the benchmark
        env:
          KUBECONFIG_TEXT: ${{ secrets.LATBENCH_KUBECONFIG }}
        run: |
          export KUBECONFIG="$RUNNER_TEMP/kubeconfig"
          (umask 077 && printf '%s\n' "$KUBECONFIG_TEXT" > "$KUBECONFIG")
          exec latbench trigger "$SCHEDULE" --namespace "$NAMESPACE" --timeout 1h --output latency

      - name: Show the verdict on the job's page
        if: ${{ !cancelled() && hashFiles('latency/summary.md') != '' }}
        run: cat latency/summary.md >> "$GITHUB_STEP_SUMMARY"

      - name: Keep the result and the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: latency
          path: latency
          if-no-files-found: ignore
