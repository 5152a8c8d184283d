FROM rust:1.95-bookworm AS build
WORKDIR /build
COPY . .
RUN cargo build --release --locked --bin tailgate

FROM debian:bookworm-slim
# The roots for an https:// upstream, target or object store.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /build/target/release/tailgate /usr/local/bin/
COPY LICENSE /usr/share/doc/tailgate/
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["tailgate"]
CMD ["--help"]
