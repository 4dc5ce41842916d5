# From the repository's root: docker build --file deploy/Dockerfile --tag prognode .

# The full image has the C compiler that PyRadiomics needs.
FROM python:3.14-trixie AS build
# This image's Python uses Debian's SQLite, which predates the WAL-reset fix. uv's has its own.
ENV UV_PYTHON_INSTALL_DIR=/opt/prognode-python UV_NO_CACHE=1
RUN pip install --no-cache-dir uv \
    && uv venv --managed-python --python 3.14 /opt/prognode \
    && /opt/prognode/bin/python -c "import sqlite3; assert sqlite3.sqlite_version_info >= (3, 51, 3)"
WORKDIR /source
COPY pyproject.toml requirements.lock README.md ./
COPY models models
COPY pipelines pipelines
COPY node node
RUN uv pip install --python /opt/prognode --compile-bytecode --constraints requirements.lock .

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/prognode prognode \
    && install --directory --owner prognode --group prognode --mode 700 /var/lib/prognode
COPY --from=build /opt/prognode-python /opt/prognode-python
COPY --from=build /opt/prognode /opt/prognode
ENV PATH=/opt/prognode/bin:$PATH \
    PROGNODE_CONFIG=/etc/prognode/config.toml \
    MPLCONFIGDIR=/tmp/matplotlib \
    NUMBA_CACHE_DIR=/var/lib/prognode/.cache/numba
USER 10001:10001
WORKDIR /var/lib/prognode
VOLUME /var/lib/prognode
EXPOSE 11112 8080
ENTRYPOINT ["prognode"]
CMD ["serve"]
