# Either image can be replaced. The second is given the first's C library, so it must have none.
ARG BUILD_IMAGE=rust:1.95-slim-bookworm
ARG RUNTIME_IMAGE=scratch

FROM ${BUILD_IMAGE} AS build
WORKDIR /src

# The dependencies get a layer of their own, which a change to the source leaves cached.
COPY Cargo.toml Cargo.lock ./
RUN mkdir -p src benches/compare \
    && echo 'fn main() {}' | tee src/main.rs > benches/compare/main.rs \
    && cargo build --release --locked

COPY src src
COPY config/dialects config/dialects
RUN touch src/main.rs && cargo build --release --locked

# All that the image holds: the binary, the libraries that it links, CA roots, and folders for the
# embedded store and the demo.
RUN install -D target/release/onceward /image/usr/local/bin/onceward \
    && for file in $(ldd target/release/onceward | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt; do \
        install -D "$file" "/image$file"; \
    done \
    && install -d -m 1777 /image/tmp \
    && install -d /data

FROM ${RUNTIME_IMAGE}
COPY --from=build /image/ /
COPY --from=build --chown=65532:65532 /data /var/lib/onceward
USER 65532:65532
ENV PATH=/usr/local/bin \
    ONCEWARD_LISTEN=0.0.0.0:8080 \
    ONCEWARD_ADMIN_LISTEN=0.0.0.0:8081
EXPOSE 8080 8081
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["onceward", "healthcheck"]
ENTRYPOINT ["onceward"]
CMD ["run"]
