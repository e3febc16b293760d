# From the repository's root: docker build -f deploy/Dockerfile -t throughline .
# One image has every command. Torch's wheels bring CUDA's libraries; the node gives the driver.
FROM python:3.11-slim-bookworm
# For the CPU kernels now, and for Triton at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make \
 && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir 'uv>=0.13,<1'
WORKDIR /app
COPY pyproject.toml README.md LICENSE ./
COPY proto proto
COPY packages packages
RUN uv sync --no-dev --no-editable --no-cache
RUN useradd --uid 1000 --create-home throughline
USER 1000
ENV PATH=/app/.venv/bin:$PATH
CMD ["gateway", "--help"]
