# The image for `beaker.image`. From the top of the checkout:
#   docker build -f beaker/Dockerfile -t open-rl . && beaker image create --name open-rl open-rl
# Triton and vLLM compile kernels at run time, so the image needs a C compiler and nvcc.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04
RUN apt-get update && apt-get install --yes --no-install-recommends \
    bubblewrap python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /open-rl
COPY .python-version ./
# Ubuntu's own Python is older than the project's.
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install uv \
    && UV_PYTHON_INSTALL_DIR=/opt/python UV_PYTHON_BIN_DIR=/usr/local/bin /opt/uv/bin/uv python install
COPY Makefile README.md constraints.txt pyproject.toml ./
COPY open_rl open_rl
COPY configs configs
RUN make install GPU=GPU
ENV PATH=/open-rl/.venv/bin:$PATH
