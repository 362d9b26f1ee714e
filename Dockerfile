FROM python:3.11.13-slim-bookworm AS build
RUN pip install --no-cache-dir uv==0.13.15
WORKDIR /src
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY proto proto
COPY shared shared
COPY services services
COPY podyard podyard
# More to install, such as .[tpu].
ARG WITH=""
RUN set -f && uv venv /opt/podyard \
    && uv pip install --python /opt/podyard --no-cache --compile-bytecode -c requirements.lock . $WITH

FROM python:3.11.13-slim-bookworm
COPY --from=build /opt/podyard /opt/podyard
# A new volume takes its owner from the folder that it is first mounted on.
RUN useradd --uid 10001 --create-home podyard \
    && mkdir -p /srv/podyard/checkpoints /srv/podyard/grafana /srv/podyard/state \
        /srv/podyard/access/hosts /srv/podyard/access/servers /srv/podyard/access/services/layout \
        /srv/podyard/access/services/membership /srv/podyard/access/services/scheduler \
    && chown -R podyard:podyard /srv/podyard
ENV PATH=/opt/podyard/bin:$PATH
USER 10001:10001
WORKDIR /home/podyard
CMD ["podyard", "--help"]
