# For a tag such as v0.1.0: builds and tests a wheel and a binary for each platform, and drafts a release with them.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
defaults:
  run:
    shell: bash
env:
  RUSTUP_TOOLCHAIN: "1.100"
jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the tools
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
          pip install -c .ci/requirements.txt maturin pytest
      - name: Build for glibc 2.28
        if: runner.os == 'Linux'
        run: |
          pip install -c .ci/requirements.txt ziglang cargo-zigbuild
          maturin build --release --target "$TARGET" --out dist --zig --compatibility manylinux_2_28
          cargo zigbuild --release --locked --target "$TARGET.2.28"
      - name: Build
        if: runner.os != 'Linux'
        run: |
          maturin build --release --target "$TARGET" --out dist
          cargo build --release --locked --target "$TARGET"
      - name: Test the binary and the wheel
        run: |
          "target/$TARGET/release/quantline" run pipelines/dynamic.toml
          pip install dist/*.whl onnx onnxruntime
          pytest -q tests/python
      - name: Pack the binary
        run: |
          program=quantline
          if [ "$RUNNER_OS" = Windows ]; then program=quantline.exe; fi
          tar -czf "dist/quantline-$TARGET.tar.gz" LICENSE-APACHE LICENSE-MIT -C "target/$TARGET/release" "$program"
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.target }}
          path: dist
  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          # Fails unless the tag is the version in Cargo.toml.
          ls "quantline-${GITHUB_REF_NAME#v}"-*.whl
          sha256sum quantline-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "See CHANGELOG.md." quantline-* SHA256SUMS
