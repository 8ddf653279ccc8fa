# One image for the head and all workers. From the repository's root:
#   docker build --platform linux/amd64 --file infra/Dockerfile --tag localhost/raycap:ray-2.61.0 .
# torch's wheels bring CUDA 13, so a GPU machine needs only NVIDIA's driver and container toolkit.
# For another version of Ray, change constraints.txt, and the tag and `rayVersion` in cluster/.
FROM python:3.11-slim-bookworm

# Java is for the scorers, rsync and ssh for `ray up`, and wget for KubeRay's probes.
# Debian withdraws a version once it is patched, so pins here would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        default-jre-headless openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# No virtual environment: `ray up` uses a login shell, which resets PATH.
# The dependencies get a layer of their own, which a change to raycap leaves alone.
WORKDIR /opt/raycap
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt

COPY README.md ./
COPY raycap raycap
COPY jobs jobs
RUN pip install --no-cache-dir --no-deps .

# `ray up` mounts the token as a file that only the machine's SSH user can read, so the ids must agree.
ARG USER_ID=1000
RUN useradd --no-log-init --create-home --shell /bin/bash --uid "$USER_ID" ray
USER $USER_ID
# `ray up` reads HOME from the image's settings.
ENV HOME=/home/ray
# Ray would end the readers between epochs, and each takes seconds to start again.
ENV RAY_idle_worker_killing_time_threshold_ms=600000
# GKE mounts NVIDIA's driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /home/ray
# Made here, or Docker would make it for the token's mount, as root.
RUN mkdir .ray

# What `raycap fetch` bakes in, such as "stock3m spice". Empty for nothing.
ARG FETCH="large stock3m"
RUN for name in $FETCH; do raycap fetch "$name" || exit 1; done

CMD ["bash"]
