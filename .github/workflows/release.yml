# A tag such as v0.1.0 makes a draft release with an archive for each platform.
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
        # Native runners, because the binary prints its own completions and man pages. The container's
        # older Ubuntu keeps the glibc that it needs at 2.35.
        include:
          - {runner: ubuntu-24.04, container: "ubuntu:22.04", target: x86_64-unknown-linux-gnu}
          - {runner: ubuntu-24.04-arm, container: "ubuntu:22.04", target: aarch64-unknown-linux-gnu}
          - {runner: macos-15-intel, target: x86_64-apple-darwin}
          - {runner: macos-15, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    timeout-minutes: 60
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - name: Install what the container lacks
        if: matrix.container
        run: |
          apt-get update
          apt-get install -y --no-install-recommends build-essential ca-certificates curl git jq
          curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --default-toolchain none
          echo "$HOME/.cargo/bin" >>"$GITHUB_PATH"
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build with the minimum Rust version
        run: |
          rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$rust" --profile minimal
          rustup default "$rust"
          cargo build --release --locked --target "$TARGET"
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
          # The dependencies' licences ask that their notices go with a binary.
          cargo metadata --locked --format-version 1 --filter-platform "$TARGET" |
            jq -r '.packages[] | select(.source) | .manifest_path | rtrimstr("/Cargo.toml")' |
            while read -r crate; do
              printf '\n==== %s ====\n\n' "${crate##*/}"
              find "$crate" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) -exec cat {} +
            done >"$name/THIRD-PARTY-LICENSES"
          tar -czf "dist/$name.tar.gz" "$name"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Publish a draft with checksums
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- *.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes -- *.tar.gz SHA256SUMS
