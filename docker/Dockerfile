# From the project's root:
#   docker build -t lockstep -f docker/Dockerfile .
#   docker build -t lockstep:cuda --build-arg VARIANT=cuda -f docker/Dockerfile .

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3 tini \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH LOCKSTEP_CACHE=/opt/lockstep

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv
RUN python3 -m venv /opt/venv
ENV PIP_NO_CACHE_DIR=1
ARG VARIANT=cpu
# Pin these to get the same bits as on a host: weights depend on torch's version.
ARG TORCH="torch torchvision"
# Empty means pip's own index.
ARG CPU_INDEX=https://download.pytorch.org/whl/cpu
# For CUDA, the second command adds the headers that torch's own NVIDIA wheels lack.
RUN case $VARIANT in \
    cpu) pip install ${CPU_INDEX:+--index-url "$CPU_INDEX"} $TORCH ;; \
    cuda) pip install $TORCH \
        && pip install "cuda-toolkit[crt,cccl]==$(python -c 'import torch; print(torch.version.cuda)').*" ;; \
    *) echo "VARIANT=$VARIANT is not available. Use cpu or cuda." && exit 2 ;; \
    esac
COPY pyproject.toml README.md LICENSE NOTICE /src/
COPY conf /src/conf
COPY examples/scripts /src/examples/scripts
COPY bench /src/bench
RUN pip install '/src[deepspeed]'
RUN python -m bench doctor --build device=$VARIANT \
    && python -m bench doctor --build backend=horovod device=cpu

FROM base
ARG VARIANT=cpu
# Triton compiles a launcher for each kernel as it runs, and torch uses Triton even for some eager operations.
# The simulated GPUs, on which check runs where there are too few, need the C++ compiler.
RUN if [ "$VARIANT" = cuda ]; then \
    apt-get update && apt-get install --yes --no-install-recommends g++ python3-dev \
    && rm -rf /var/lib/apt/lists/*; \
    fi
COPY --from=build /opt/venv /opt/venv
COPY --from=build /opt/lockstep/byteps /opt/lockstep/byteps
COPY --from=build /opt/lockstep/horovod /opt/lockstep/horovod
COPY docker/entrypoint /usr/local/bin/entrypoint
# The cache is open to any user, since the container takes on the owner of its runs folder.
RUN useradd --uid 1000 lockstep \
    && install -d -o lockstep /work /work/runs \
    && chmod 1777 /opt/lockstep \
    && chmod -R a+rX /opt/lockstep /usr/local/bin/entrypoint
USER lockstep
WORKDIR /work
ENV HOME=/tmp
ENTRYPOINT ["tini", "--", "sh", "/usr/local/bin/entrypoint"]
