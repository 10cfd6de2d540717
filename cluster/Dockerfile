# docker build -f cluster/Dockerfile -t dist-gnn:cpu .
FROM python:3.11-slim-bookworm

# KubeRay's probes need wget. Ray's launcher needs rsync, and ssh to start workers from the head.
RUN apt-get update && apt-get install -y --no-install-recommends wget rsync openssh-client \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md LICENSE /opt/dist-gnn/
RUN pip install --no-cache-dir -c /opt/dist-gnn/constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
COPY dist_gnn /opt/dist-gnn/dist_gnn
COPY configs /opt/dist-gnn/configs
RUN pip install --no-cache-dir -c /opt/dist-gnn/constraints.txt '/opt/dist-gnn[cloud,delta,iceberg,index,postgres,text]'

# The launcher mounts the token under HOME. Only the id of the machines' SSH user may read it.
ARG USER_ID=1000
RUN useradd --create-home --uid $USER_ID gnn && mkdir /home/gnn/.ray && chown gnn /home/gnn/.ray
ENV HOME=/home/gnn
USER $USER_ID
WORKDIR /opt/dist-gnn
