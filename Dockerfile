ARG BASE=debian:bookworm-slim

FROM rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --profile dist --locked && strip target/dist/allot
# The certificates are for a PostgreSQL server or a webhook whose own comes from a public authority.
RUN mkdir /files && cp target/dist/allot /etc/ssl/certs/ca-certificates.crt /files/

# scripts/image gives this stage's files from the machine, so that nothing is compiled.
FROM scratch AS files
COPY --from=build /files /

FROM $BASE
COPY --from=files ca-certificates.crt /etc/ssl/certs/
COPY --from=files allot /usr/local/bin/
USER 7700:7700
# This makes the folder, and makes it the user's.
WORKDIR /var/lib/allot
ENV ALLOT_HOME=/var/lib/allot/home
EXPOSE 7700
ENTRYPOINT ["allot"]
CMD ["serve", "--executor=kubernetes", "--listen=0.0.0.0:7700"]
