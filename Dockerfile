# One image with both programs. To package programs that are already built, skip the compiler:
#   docker build --build-context programs=DIR .
ARG BUILDER=rust:1.95-bookworm
ARG BASE=debian:bookworm-slim

FROM $BUILDER AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ libclang-dev
WORKDIR /src
COPY . .
# Laid out as the Makefile's EMBANK_CACHE is, so that one of those can be mounted and named here.
ARG CACHE=/cache
RUN --mount=type=cache,target=/cache \
    version=$(sed -n '/^name = "librocksdb-sys"/{n;s/^version = "\([0-9.]*\).*/\1/p}' Cargo.lock) \
    && export ROCKSDB_LIB_DIR="$CACHE/rocksdb-$version" ROCKSDB_STATIC=1 CARGO_TARGET_DIR="$CACHE/target" \
    && scripts/build-rocksdb "$version" "$ROCKSDB_LIB_DIR" \
    && cargo build --release --locked -p embank-cli \
    && cargo build --release --locked -p embank-operator \
    && install --strip -D -t /programs "$CACHE/target/release/embank" "$CACHE/target/release/embank-operator"

FROM scratch AS programs
COPY --from=build /programs /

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
