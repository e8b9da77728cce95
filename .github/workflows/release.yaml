# Publishes a release from a tag such as v1.2.3. docs/contributing/releasing.md has the steps.
name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

concurrency:
  group: release-${{ github.ref }}

defaults:
  run:
    shell: bash

jobs:
  build:
    name: Test, and build the wheel and the charts
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Check that the tag names the version
        id: names
        run: |
          version=$(PYTHONPATH=loadgen python3 -c 'import latbench; print(latbench.__version__)')
          if [[ $GITHUB_REF_NAME != "v$version" ]]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but the version is $version. Tag this commit as v$version."
            exit 1
          fi
          echo "version=$version" >>"$GITHUB_OUTPUT"
          # An image's name must be in lower case.
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends libssl-dev
      - run: make lint
      - run: make test
      - name: Build dist/, then install its wheel and run it
        run: make release-check PYTHONS=python3
        env:
          IMAGE: ${{ steps.names.outputs.registry }}/latbench
      - uses: actions/upload-artifact@v6
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  image:
    name: Publish the image and the charts
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    env:
      REGISTRY: ${{ needs.build.outputs.registry }}
      VERSION: ${{ needs.build.outputs.version }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          name: dist
          path: dist
      - uses: docker/setup-qemu-action@v3
        with:
          platforms: arm64
      - uses: docker/setup-buildx-action@v3
      - name: Check that the image starts on each architecture
        run: |
          for platform in linux/amd64 linux/arm64; do
            docker buildx build --platform "$platform" --load --tag latbench:check .
            [[ $(docker run --rm --platform "$platform" latbench:check --version) == "$VERSION" ]]
            docker run --rm --platform "$platform" --entrypoint python latbench:check \
              -c 'import locust, latbench.runner.worker'
          done
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: docker/build-push-action@v6
        with:
          context: .
          platforms: linux/amd64,linux/arm64
          push: true
          tags: ${{ env.REGISTRY }}/latbench:${{ env.VERSION }}
          labels: |
            org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
            org.opencontainers.image.revision=${{ github.sha }}
            org.opencontainers.image.version=${{ env.VERSION }}
      - name: Push the charts
        run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          for chart in dist/*.tgz; do
            helm push "$chart" "oci://$REGISTRY/charts"
          done
        env:
          TOKEN: ${{ github.token }}

  github:
    name: Publish the GitHub release
    needs: image
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: dist
          path: dist
      - run: |
          changelog=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag \
            --notes "[The changelog]($changelog) lists the changes and the upgrade steps."
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}

  # Last, because PyPI never takes a version twice.
  pypi:
    name: Publish the wheel and the sdist
    needs: github
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: dist
          path: dist
      - name: Leave out the charts
        run: rm dist/*.tgz
      - uses: pypa/gh-action-pypi-publish@release/v1
