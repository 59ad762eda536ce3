# Publishes a release for a tag such as v0.2.0. The repository's variable IMAGE_REPOSITORY names where the
# image goes, and CHART_REPOSITORY where the chart goes. Both are on one registry, which takes the secrets
# REGISTRY_USER and REGISTRY_PASSWORD.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  publish:
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      IMAGE: ${{ vars.IMAGE_REPOSITORY }}
      CHARTS: ${{ vars.CHART_REPOSITORY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check the tag against the chart's version
        run: |
          grep --line-regexp --fixed-strings "appVersion: ${GITHUB_REF_NAME#v}" deploy/chart/Chart.yaml
      - name: Install the compilers
        run: |
          rustup toolchain install 1.95.0 --profile minimal --component rust-src
          rustup default 1.95.0
          sudo apt-get update
          sudo apt-get install --yes gcc-aarch64-linux-gnu libc6-dev-arm64-cross skopeo
      - name: Build
        run: |
          cargo xtask dist --all-architectures --image-repository "$IMAGE" \
            --runbook-url "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/docs/alerts.md"
      - name: Publish the image and the chart
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          version=${GITHUB_REF_NAME#v}
          skopeo login --username "$REGISTRY_USER" --password-stdin "${IMAGE%%/*}" <<<"$REGISTRY_PASSWORD"
          helm registry login --username "$REGISTRY_USER" --password-stdin "${CHARTS%%/*}" <<<"$REGISTRY_PASSWORD"
          skopeo copy --all "oci-archive:dist/podlane-$version.oci.tar" "docker://$IMAGE:$version"
          helm push "dist/podlane-$version.tgz" "oci://$CHARTS"
      - name: Publish the files and their checksums
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*

  kubectl-plugin:
    needs: publish
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, platform: linux-amd64 }
          - { runner: ubuntu-24.04-arm, platform: linux-arm64 }
          - { runner: macos-15-intel, platform: darwin-amd64 }
          - { runner: macos-15, platform: darwin-arm64 }
          - { runner: windows-2022, platform: windows-amd64, ending: .exe }
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build and publish
        shell: bash
        env:
          GH_TOKEN: ${{ github.token }}
          PLATFORM: ${{ matrix.platform }}
          ENDING: ${{ matrix.ending }}
        run: |
          rustup toolchain install 1.95.0 --profile minimal
          cargo +1.95.0 build --locked --release --package kubectl-podlane
          archive=kubectl-podlane-${GITHUB_REF_NAME#v}-$PLATFORM.tar.gz
          tar --create --gzip --file "$archive" LICENSE --directory target/release "kubectl-podlane$ENDING"
          openssl dgst -sha256 -r "$archive" >"$archive.sha256"
          gh release upload "$GITHUB_REF_NAME" "$archive" "$archive.sha256"

  krew-manifest:
    needs: kubectl-plugin
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make and publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          rustup toolchain install 1.95.0 --profile minimal
          gh release download "$GITHUB_REF_NAME" --pattern 'kubectl-podlane-*.tar.gz' --dir archives
          cargo +1.95.0 xtask krew --repository "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" archives/* >krew-podlane.yaml
          gh release upload "$GITHUB_REF_NAME" krew-podlane.yaml
