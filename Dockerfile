# Any image with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS build
RUN python3 -m venv /opt/tapewire
WORKDIR /source
# The dependencies have a layer of their own, which a change to the code leaves alone.
COPY pyproject.toml constraints.txt ./
# The extras are among them, so that one image samples, and serves as a front end, a scheduler or a worker.
RUN python3 -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = project['optional-dependencies']; \
print(*project['dependencies'], *extras['cluster'], *extras['sample'], sep='\n')" \
        > requirements.txt \
    && /opt/tapewire/bin/pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY . .
RUN /opt/tapewire/bin/pip install --no-cache-dir --no-deps .

FROM ${BASE_IMAGE}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data --shell /usr/sbin/nologin tapewire \
    && install --directory --owner tapewire --group tapewire --mode 700 /data
COPY --from=build /opt/tapewire /opt/tapewire
ENV PATH=/opt/tapewire/bin:$PATH \
    TAPEWIRE_HOST=0.0.0.0 \
    TAPEWIRE_PORT=8000 \
    TAPEWIRE_DATA_DIR=/data
# The sampler's libraries write caches as they load, and the home may be read-only.
ENV XDG_CACHE_HOME=/tmp/cache MPLCONFIGDIR=/tmp/cache/matplotlib
USER 10001:10001
VOLUME /data
EXPOSE 8000
# It reads the port and the use of TLS from the variables, so set those there and not by flags.
HEALTHCHECK --interval=15s --timeout=5s --start-period=10s CMD ["python3", "-m", "tapewire.app.http.server.probe"]
ENTRYPOINT ["tapewire"]
CMD ["serve"]
