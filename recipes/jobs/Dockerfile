# From the root of a checkout:
#   docker build -f recipes/jobs/Dockerfile -t packtrain:0.1.0 .
# torch's wheel brings its own CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim-bookworm

# torch.compile needs a C++ compiler, KubeRay's probes need wget, and the cluster launcher needs rsync.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget rsync openssh-client \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/packtrain
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY models models
COPY platform platform
COPY recipes recipes
# boto3 is for Ray's autoscaler on AWS.
RUN pip install --no-cache-dir --constraint constraints.txt . boto3

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
WORKDIR /root
CMD ["packtrain", "--help"]
