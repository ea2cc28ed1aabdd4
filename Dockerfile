FROM rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --release --locked && strip target/release/allot

FROM debian:bookworm-slim
# For a PostgreSQL server whose certificate comes from a public authority.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/release/allot /usr/local/bin/
RUN install -d -o 7700 -g 7700 /var/lib/allot
USER 7700:7700
ENV ALLOT_HOME=/var/lib/allot/home
EXPOSE 7700
ENTRYPOINT ["allot"]
CMD ["serve", "--executor=kubernetes", "--listen=0.0.0.0:7700"]
