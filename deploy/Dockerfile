# Two images, built from the repository's root:
#   docker build -f deploy/Dockerfile --target service .    `ulter serve`, without Prefect, DVC and Great Expectations
#   docker build -f deploy/Dockerfile --target pipeline .   every command, and MLflow's server
FROM python:3.12-slim AS base
# LightGBM needs OpenMP.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv
RUN useradd --uid 1000 ulter && install --directory --owner ulter /workspace
ENV UV_PROJECT_ENVIRONMENT=/opt/ulter UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
ENV PATH=/opt/ulter/bin:$PATH HOME=/tmp USER=ulter
WORKDIR /source
COPY . .

FROM base AS pipeline
RUN uv sync --frozen --no-dev --no-editable
USER ulter
WORKDIR /workspace

FROM base AS service
RUN uv sync --frozen --only-group service
RUN uv pip install --python "$UV_PROJECT_ENVIRONMENT" --no-deps .
USER ulter
WORKDIR /workspace
