# The image for the Helm chart: the `outrigger` command with RDMA, run by a user that is not root.
# For GPUs, set BASE to one of NVIDIA's CUDA runtime images with cuDNN, on Ubuntu 24.04 or later.
ARG BASE=debian:bookworm-slim

FROM rust:1.95-bookworm AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends pkg-config libclang-dev libibverbs-dev librdmacm-dev
WORKDIR /source
COPY . .
RUN cargo build --locked --release --features rdma --bin outrigger

FROM ${BASE}
# The certificates are for object stores. The chart's probes need bash, which the base image has.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libibverbs1 librdmacm1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/outrigger /usr/local/bin/outrigger
USER 65532:65532
ENTRYPOINT ["outrigger"]
