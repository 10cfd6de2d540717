# docker build -f cluster/Dockerfile -t dist-gnn:cpu .
FROM python:3.11-slim-bookworm

# KubeRay's probes need wget, and Ray's launcher needs rsync.
RUN apt-get update && apt-get install -y --no-install-recommends wget rsync && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md LICENSE /opt/dist-gnn/
RUN pip install --no-cache-dir -c /opt/dist-gnn/constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
COPY dist_gnn /opt/dist-gnn/dist_gnn
COPY configs /opt/dist-gnn/configs
RUN pip install --no-cache-dir -c /opt/dist-gnn/constraints.txt /opt/dist-gnn && useradd --create-home --uid 1000 gnn
USER 1000
WORKDIR /opt/dist-gnn
