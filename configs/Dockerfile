# This image has the proxy, without torch. Build it from the repository's root:
#   docker build --file configs/Dockerfile --tag tokenlane:0.3.0 .

FROM python:3.11-slim AS build
# Set this to [grpc], or to [engine] for an image that can run the bundled engine.
ARG EXTRAS=""
# [engine] gets torch from here. This build is for CPUs; PyPI's brings gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /source
COPY . .
RUN python -m venv /venv \
 && case "${EXTRAS}" in *engine*) \
      /venv/bin/pip install --no-cache-dir --no-deps --constraint constraints.txt \
        --index-url "${TORCH_INDEX}" torch;; \
    esac \
 && /venv/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS}"

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --create-home tokenlane
COPY --from=build /venv /venv
ENV PATH=/venv/bin:$PATH
# The user is numeric, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/tokenlane
EXPOSE 8080
ENTRYPOINT ["tokenlane"]
CMD ["serve", "--host", "0.0.0.0", "--config", "/etc/tokenlane/tokenlane.yaml"]
