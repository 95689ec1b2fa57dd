# Any base with Python 3.11 or later, its venv module and a shell.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
ENV PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1
COPY pyproject.toml requirements.lock ./
# The lock also holds the test tools. As a constraint it gives versions and hashes, and adds nothing.
RUN python3 -m venv /build \
 && python3 -m venv --without-pip /opt/tunnel \
 && python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > runtime.txt \
 && /build/bin/pip install --require-hashes -c requirements.lock hatchling \
 && /build/bin/pip --python /opt/tunnel/bin/python3 install --require-hashes -c requirements.lock -r runtime.txt
COPY README.md LICENSE ./
COPY tunnel tunnel
RUN /build/bin/hatchling build --target wheel \
 && /build/bin/pip --python /opt/tunnel/bin/python3 install --no-deps dist/*.whl

FROM ${BASE}
COPY --from=build /opt/tunnel /opt/tunnel
# A new named volume takes this owner and mode.
RUN install -d -m 700 -o 65532 -g 65532 /var/lib/tunnel
ENV PATH=/opt/tunnel/bin:$PATH TUNNEL_STATE=/var/lib/tunnel
USER 65532:65532
VOLUME /var/lib/tunnel
ENTRYPOINT ["tunnel"]
CMD ["--help"]
