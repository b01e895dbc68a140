# Both images: DEVICE=cuda (CUDA and NCCL) or DEVICE=cpu. See docs/docker.md.
ARG DEVICE=cuda
# torch's wheels carry NCCL and the CUDA libraries, so the small `base` image is enough to run.
ARG CUDA_BUILD_BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
ARG CUDA_RUN_BASE=nvidia/cuda:13.0.2-base-ubuntu24.04
ARG CPU_BASE=debian:12-slim

FROM ${CUDA_BUILD_BASE} AS cuda-build
FROM ${CUDA_RUN_BASE} AS cuda-run
FROM ${CPU_BASE} AS cpu-build
FROM ${CPU_BASE} AS cpu-run

# Holds no wheels, unless replaced by: --build-context wheels=DIR
FROM scratch AS wheels
COPY constraints.txt /

# hadolint ignore=DL3006
FROM ${DEVICE}-build AS build
ARG DEVICE
COPY docker/install.sh /
RUN /install.sh compilers

ARG TORCH_INDEX=
COPY constraints.txt /source/
RUN --mount=type=bind,from=wheels,target=/wheels \
    --mount=type=secret,id=pip,target=/etc/pip.conf \
    /install.sh torch

COPY pyproject.toml setup.cfg README* /source/
COPY conf /source/conf
COPY hvdtrain /source/hvdtrain
RUN --mount=type=bind,from=wheels,target=/wheels \
    --mount=type=secret,id=pip,target=/etc/pip.conf \
    --mount=type=cache,target=/var/cache/hvdtrain \
    /install.sh hvdtrain

# hadolint ignore=DL3006
FROM ${DEVICE}-run
ARG DEVICE
COPY docker/install.sh /usr/local/share/hvdtrain/
RUN /usr/local/share/hvdtrain/install.sh runtime
COPY --from=build /opt/hvdtrain /opt/hvdtrain
COPY docker/ssh_config docker/sshd_config /etc/ssh/
COPY docker/entrypoint.sh /usr/local/bin/hvdtrain-entrypoint

ENV PATH=/opt/hvdtrain/bin:${PATH} HOME=/home/trainer LANG=C.UTF-8
USER 1000:1000
WORKDIR /workspace
# Finds Horovod built, and proves it again without the compilers and without root.
RUN HOME=/tmp/proof hvdtrain setup && rm -rf /tmp/proof

ENTRYPOINT ["tini", "-s", "--", "hvdtrain-entrypoint"]
CMD ["python", "-m", "hvdtrain"]
