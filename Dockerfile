# syntax=docker/dockerfile:1
# docs/docker.md explains the two targets, `rtx` (the default) and `tensorrt`.
FROM python:3.12-slim AS base
RUN --mount=target=/source pip install --no-cache-dir "/source[remote,serve]" \
    && useradd --create-home --uid 1000 app
ENTRYPOINT ["trt-build"]

# These plans are tuned on the GPU that runs them, so they are pulled or built at first start, into a volume.
FROM base AS tensorrt
RUN pip install --no-cache-dir "tensorrt>=10.14,<11.5" && install -d -o app /data
ENV TRT_BUILD_CACHE=/data/cache HF_HOME=/data/hub
VOLUME /data
USER app
CMD ["sd15", "--backend", "tensorrt", "--min", "256", "--max", "1024", "--batch", "16"]

# TensorRT-RTX needs no GPU to build. The download and the cache stay out of the image.
# A stock architecture needs no torch. Status 4 means that the recipe does, for a LoRA or an export.
FROM python:3.12-slim AS plans
RUN --mount=target=/source pip install --no-cache-dir --no-deps /source && pip install --no-cache-dir \
    click cuda-bindings huggingface-hub ml-dtypes msgspec numpy nvidia-ml-py onnx onnx-graphsurgeon platformdirs \
    psutil pyyaml rich safetensors "tensorrt-rtx>=1.7,<2" tqdm
ARG RECIPE=engines/sd15.toml
RUN --mount=target=/source \
    --mount=type=cache,target=/root/.cache \
    --mount=type=secret,id=HF_TOKEN,env=HF_TOKEN \
    bundle() { trt-build bundle -f "/source/$RECIPE" --backend rtx --no-weights --out /models/model; }; \
    bundle || { [ $? = 4 ] && pip install --no-cache-dir /source && bundle; }

FROM base AS rtx
COPY --from=plans /models /models
USER app
WORKDIR /home/app
CMD ["generate", "/models/model", "--prompt", "a lighthouse at dusk"]
