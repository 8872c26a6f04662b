# The base image supplies Python 3.11 or later and a GPU build of torch 2.11 or later.
#   NVIDIA:  docker build -t fp8 .
#   AMD:     docker build -t fp8 --build-arg BASE_IMAGE=rocm/pytorch:latest --build-arg EXTRAS=lora,datasets,fla .
ARG BASE_IMAGE=pytorch/pytorch:2.11.0-cuda13.0-cudnn9-devel
FROM ${BASE_IMAGE}
ARG EXTRAS=lora,datasets,cudnn,fla

COPY pyproject.toml README.md LICENSE /opt/fp8cli/
COPY fp8cli /opt/fp8cli/fp8cli
COPY plugins /opt/fp8cli/plugins

# Holding torch at the image's version stops pip from replacing a ROCm build with a CUDA one.
RUN python3 -c "import importlib.metadata as m; print('torch==' + m.version('torch'))" > /tmp/constraints.txt \
    && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --constraint /tmp/constraints.txt \
    "/opt/fp8cli[${EXTRAS}]"

WORKDIR /workspace
ENTRYPOINT ["fp8"]
CMD ["--help"]
