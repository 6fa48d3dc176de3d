# Builds the image, the chart and the wheel, and keeps them with the run. It publishes nothing.
name: build

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: true

jobs:
  chart-and-wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/cache@v4
        with:
          path: ~/.cache/embank/rocksdb-*
          key: rocksdb-${{ hashFiles('scripts/build-rocksdb') }}-${{ hashFiles('Cargo.lock') }}
          restore-keys: rocksdb-${{ hashFiles('scripts/build-rocksdb') }}-
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: docker build --tag "embank:$GITHUB_SHA" .
      - run: docker run --rm "embank:$GITHUB_SHA" --version
      - run: docker save --output image.tar "embank:$GITHUB_SHA"
      - uses: actions/upload-artifact@v4
        with:
          name: image
          path: image.tar
