# A tag such as v0.2.0 makes a draft release with a wheel and an archive for each platform, and the images.
name: release
on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        # Native runners, because the binary runs its demo and prints its own completions and man pages.
        include:
          - {runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu}
          - {runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu}
          - {runner: macos-15-intel, target: x86_64-apple-darwin}
          - {runner: macos-15, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Build with the minimum Rust version
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$rust" --profile minimal
          rustup default "$rust"
          scripts/build-wheel.sh "$TARGET"
      - name: Install the wheel and run its demo
        run: scripts/check-wheel.sh dist/*.whl
      - name: Pack
        run: |
          binary=target/$TARGET/release/tailgate
          if [[ $("$binary" --version) != "tailgate ${GITHUB_REF_NAME#v}" ]]; then
            echo "the tag $GITHUB_REF_NAME is not the version in Cargo.toml" >&2
            exit 1
          fi
          name=tailgate-$GITHUB_REF_NAME-$TARGET
          mkdir -p "$name/completions" dist
          cp "$binary" LICENSE README.md "$name"
          "$binary" completions bash >"$name/completions/tailgate.bash"
          "$binary" completions zsh >"$name/completions/_tailgate"
          "$binary" completions fish >"$name/completions/tailgate.fish"
          "$binary" man --out "$name/man"
          scripts/third-party-licences.sh "$TARGET" >"$name/THIRD-PARTY-LICENSES"
          tar -czf "dist/$name.tar.gz" "$name"
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.target }}
          path: dist
          if-no-files-found: error

  image:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, architecture: amd64}
          - {runner: ubuntu-24.04-arm, architecture: arm64}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Build the image, run its demo, and save it for `docker load`
        run: |
          image=tailgate:${GITHUB_REF_NAME#v}
          docker build --tag "$image" .
          docker run --rm --workdir /tmp "$image" demo
          mkdir dist
          docker save "$image" | gzip >"dist/tailgate-$GITHUB_REF_NAME-image-$ARCHITECTURE.tar.gz"
      - uses: actions/upload-artifact@v7
        with:
          name: image-${{ matrix.architecture }}
          path: dist
          if-no-files-found: error

  publish:
    needs: [build, image]
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - name: Publish a draft with checksums
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- *.whl *.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes -- *.whl *.tar.gz SHA256SUMS
