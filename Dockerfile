# The server. docs/install.md shows how to run it.
FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/qwenlet && /opt/qwenlet/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
COPY --from=build /opt/qwenlet /opt/qwenlet
RUN useradd --create-home qwenlet && install -d -o qwenlet /models
USER qwenlet
ENV PATH=/opt/qwenlet/bin:$PATH QWENLET_HOME=/models
VOLUME /models
EXPOSE 8080
ENTRYPOINT ["qwenlet", "serve", "--host", "0.0.0.0"]
