# buildah build -t reach .        or        docker build -f Containerfile -t reach .
# Behind a package mirror with a private CA, add: --secret id=ca-bundle,src=FILE

# Any Debian with apt whose python3 is 3.11 or later, which means bookworm or later.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS system
# A base may end as another user.
USER 0
# nftables is for `reach capture`, and ca-certificates for verifying upstreams.
RUN --mount=type=secret,id=ca-bundle,mode=0444 \
    set -eu; \
    trust=; [ ! -s /run/secrets/ca-bundle ] || trust="-o Acquire::https::CAInfo=/run/secrets/ca-bundle"; \
    apt-get $trust update -qq; \
    DEBIAN_FRONTEND=noninteractive apt-get $trust install -y -qq --no-install-recommends \
        -o Dpkg::Options::=--force-unsafe-io -o 'Dpkg::Options::=--path-exclude=/usr/share/man/*' \
        ca-certificates nftables python3; \
    rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /var/cache/apt/*.bin; \
    echo 'reach:x:17400:17400::/var/lib/reach:/usr/sbin/nologin' >>/etc/passwd; \
    echo 'reach:x:17400:' >>/etc/group; \
    install -d -o 17400 -g 17400 -m 0700 /var/lib/reach

FROM system AS build
ARG UV_VERSION=0.14.0
# Bytecode is compiled now because a read-only root would have it compiled again at every start. It is not
# tied to the sources' times, which a builder may round when it writes a layer.
ENV UV_PROJECT_ENVIRONMENT=/opt/reach UV_PYTHON=/usr/bin/python3 UV_PYTHON_DOWNLOADS=never \
    UV_COMPILE_BYTECODE=1 PYC_INVALIDATION_MODE=UNCHECKED_HASH UV_NO_CACHE=1
WORKDIR /src
COPY pyproject.toml uv.lock ./
RUN --mount=type=secret,id=ca-bundle,mode=0444 \
    set -eu; \
    trust=; [ ! -s /run/secrets/ca-bundle ] || { \
        export SSL_CERT_FILE=/run/secrets/ca-bundle PIP_CERT=/run/secrets/ca-bundle; \
        trust="-o Acquire::https::CAInfo=/run/secrets/ca-bundle"; }; \
    apt-get $trust update -qq; \
    DEBIAN_FRONTEND=noninteractive apt-get $trust install -y -qq --no-install-recommends python3-venv; \
    /usr/bin/python3 -m venv /opt/uv; \
    /opt/uv/bin/pip install --quiet --no-cache-dir "uv==${UV_VERSION}"; \
    /opt/uv/bin/uv sync --locked --no-dev --all-extras --no-install-project
COPY README.md ./
COPY sidecar sidecar
COPY plugins plugins
RUN --mount=type=secret,id=ca-bundle,mode=0444 \
    set -eu; \
    [ ! -s /run/secrets/ca-bundle ] || export SSL_CERT_FILE=/run/secrets/ca-bundle; \
    /opt/uv/bin/uv sync --locked --no-dev --all-extras --no-editable; \
    chmod -R u=rwX,go=rX /opt/reach

FROM system
LABEL org.opencontainers.image.title="Agent-Reach" \
      org.opencontainers.image.description="A sidecar that makes an AI agent's tool calls safe and reliable."
COPY --from=build /opt/reach /opt/reach
ENV PATH=/opt/reach/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    REACH_STATE=/var/lib/reach
# A number, so that Kubernetes can check runAsNonRoot. `reach capture` leaves this user's traffic alone.
USER 17400:17400
ENTRYPOINT ["reach"]
CMD ["run"]
