# One image with both programs. To package programs that are already built, skip the compiler:
#   docker build --build-context programs=DIR .
ARG BASE=debian:bookworm-slim

FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ libclang-dev
WORKDIR /src
ENV ROCKSDB_LIB_DIR=/rocksdb ROCKSDB_STATIC=1
COPY scripts/build-rocksdb scripts/
COPY Cargo.lock ./
# The cache keeps RocksDB, the slowest part, across changes to the lock file.
RUN --mount=type=cache,target=/cache \
    version=$(sed -n '/^name = "librocksdb-sys"/{n;s/^version = "\([0-9.]*\).*/\1/p}' Cargo.lock) \
    && scripts/build-rocksdb "$version" "/cache/$(uname -m)-$version" \
    && install -D "/cache/$(uname -m)-$version/librocksdb.a" "$ROCKSDB_LIB_DIR/librocksdb.a"
COPY . .
RUN cargo build --release --locked -p embank-cli -p embank-operator

FROM scratch AS programs
COPY --from=build /src/target/release/embank /src/target/release/embank-operator /

FROM $BASE
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libstdc++6 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=programs /embank /embank-operator /usr/local/bin/
# The NVIDIA runtime mounts the CUDA driver only for an image that asks for it.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
EXPOSE 7400
ENTRYPOINT ["/usr/local/bin/embank"]
