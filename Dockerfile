# The image for charts/gpurail. In a clone: docker build -t IMAGE .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN python -m venv /opt/gpurail && /opt/gpurail/bin/pip install --no-cache-dir '/source[kubernetes]'

FROM ${BASE}
COPY --from=build /opt/gpurail /opt/gpurail
ENV PATH=/opt/gpurail/bin:$PATH
ENTRYPOINT ["gpurail"]
CMD ["site", "kubernetes"]
