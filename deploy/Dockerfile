# One image for scheduler, workers and jobs, since they must run the same versions.
#   docker build -f deploy/Dockerfile -t daskstack:0.1.0 .
FROM python:3.13-slim-trixie AS build

WORKDIR /source
RUN python -m venv /opt/daskstack
COPY deploy/requirements.txt .
RUN /opt/daskstack/bin/pip install --no-cache-dir --no-deps -r requirements.txt
COPY pyproject.toml README.md ./
COPY daskstack daskstack
RUN /opt/daskstack/bin/pip install --no-cache-dir --no-deps . \
	&& /opt/daskstack/bin/pip check

FROM python:3.13-slim-trixie

# LightGBM's wheel links to the system's OpenMP.
RUN apt-get update \
	&& apt-get install -y --no-install-recommends libgomp1 \
	&& rm -rf /var/lib/apt/lists/* \
	&& useradd --uid 10001 --no-log-init --home-dir /tmp daskstack
COPY --from=build /opt/daskstack /opt/daskstack

# Only /tmp has to be writable. The scoring kernel is compiled on first use, for the CPU that
# runs it, and a container's processes share the result through NUMBA_CACHE_DIR.
ENV PATH=/opt/daskstack/bin:$PATH \
	HOME=/tmp \
	NUMBA_CACHE_DIR=/tmp/numba

# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001
WORKDIR /tmp
CMD ["daskstack", "--help"]
