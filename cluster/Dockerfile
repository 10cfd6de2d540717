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

# The kernels are compiled once, here, for any processor with AVX2. On Arm, build with NUMBA_CPU_NAME=generic.
ARG NUMBA_CPU_NAME=x86-64-v3
ENV NUMBA_CPU_NAME=$NUMBA_CPU_NAME NUMBA_CPU_FEATURES= NUMBA_CACHE_DIR=/home/gnn/.cache/numba
ENV NUMBA_CACHE_LOCATOR_CLASSES=dist_gnn.kernels.cache.SharedByCopies,UserWideCacheLocator
COPY cluster/compile_kernels.py /opt/dist-gnn/cluster/
RUN python /opt/dist-gnn/cluster/compile_kernels.py
WORKDIR /opt/dist-gnn
