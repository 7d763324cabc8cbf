# From the root of a checkout:
#   docker build -f recipes/jobs/Dockerfile -t packtrain:0.1.0 .
# For EFA on AWS, add --build-arg EFA_INSTALLER=latest, or a version that bundles the NCCL plugin.
# torch's wheel brings its own CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim-bookworm

# torch.compile needs a C++ compiler, KubeRay's probes need wget, and the cluster launcher needs rsync. Without the
# RDMA libraries, NCCL finds no InfiniBand or RoCE card and falls back to TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget rsync openssh-client \
        libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

# The installer brings libfabric and NCCL's plugin for it. The kernel module and the limits are the host's.
ARG EFA_INSTALLER=""
RUN if [ -n "$EFA_INSTALLER" ]; then \
        wget -qO- "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_INSTALLER.tar.gz" | tar -xzC /tmp \
        && apt-get update \
        && (cd /tmp/aws-efa-installer && ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify) \
        && find /opt/amazon -name 'libnccl-net*.so' -printf '%h\n' | grep . > /etc/ld.so.conf.d/nccl-efa.conf \
        && ldconfig \
        && rm -rf /tmp/aws-efa-installer /var/lib/apt/lists/*; \
    fi

WORKDIR /opt/packtrain
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY models models
COPY platform platform
COPY recipes recipes
# boto3 is for Ray's autoscaler on AWS.
RUN pip install --no-cache-dir --constraint constraints.txt '.[nf4,recurrent,wandb,mlflow]' boto3

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
WORKDIR /root
CMD ["packtrain", "--help"]
