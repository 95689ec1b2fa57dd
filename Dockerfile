# Any base with Python 3.11 or later, its venv module and a shell.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1
COPY requirements.lock ./
RUN python3 -m venv /build \
 && /build/bin/pip wheel --require-hashes -r requirements.lock --wheel-dir /wheels
COPY pyproject.toml README.md LICENSE ./
COPY tunnel tunnel
# The lock holds the test tools too. Of its wheels, pip takes only what the package needs.
RUN python3 -m venv --without-pip /opt/tunnel \
 && /build/bin/pip --python /opt/tunnel/bin/python3 install --no-index --find-links /wheels .

FROM ${BASE}
COPY --from=build /opt/tunnel /opt/tunnel
# A new named volume takes this owner and mode.
RUN mkdir -p /var/lib/tunnel && chmod 700 /var/lib/tunnel && chown 65532:65532 /var/lib/tunnel
ENV PATH=/opt/tunnel/bin:$PATH TUNNEL_STATE=/var/lib/tunnel
USER 65532:65532
VOLUME /var/lib/tunnel
ENTRYPOINT ["tunnel"]
CMD ["--help"]
