# syntax=docker/dockerfile:1
# There are two targets. `rtx`, the default, has a compiled model in the image. `tensorrt` compiles one when the
# container first starts. docs/serving.md shows how to use each.
FROM python:3.12-slim AS base
RUN --mount=target=/source pip install --no-cache-dir "/source[remote,serve]" \
    && useradd --create-home --uid 1000 app
ENTRYPOINT ["trt-build"]

# The tensorrt backend tunes plans on a real GPU, and `docker build` has none. So the container pulls or builds its
# plans when it first starts, and keeps them in a volume.
FROM base AS tensorrt
RUN pip install --no-cache-dir "tensorrt>=10.14,<11.5" && install -d -o app /data
ENV TRT_BUILD_CACHE=/data/cache HF_HOME=/data/hub
VOLUME /data
USER app
CMD ["sd15", "--backend", "tensorrt", "--min", "256", "--max", "1024", "--batch", "16"]

# This stage compiles the recipe into a bundle with TensorRT-RTX, which needs no GPU. The downloaded model and the
# cache stay in a cache mount, out of the image. The bundle gets the weights only if its plans do not hold them all.
# Most recipes build without torch, so the first attempt leaves it out. Exit status 4 can mean that this recipe needs
# torch, to merge a LoRA or to export a graph. The second attempt therefore installs every dependency.
FROM python:3.12-slim AS plans
RUN --mount=target=/source pip install --no-cache-dir --no-deps /source && pip install --no-cache-dir \
    click cuda-bindings filelock huggingface-hub ml-dtypes msgspec numpy nvidia-ml-py onnx onnx-graphsurgeon \
    platformdirs psutil pyyaml rich safetensors "tensorrt-rtx>=1.7,<2" tqdm
ARG RECIPE=engines/sd15.toml
RUN --mount=target=/source \
    --mount=type=cache,target=/root/.cache \
    --mount=type=secret,id=HF_TOKEN,env=HF_TOKEN \
    bundle() { trt-build bundle -f "/source/$RECIPE" --backend rtx --weights-if-needed --out /models/model; }; \
    bundle || { [ $? = 4 ] && pip install --no-cache-dir /source && bundle; }

# The final image holds trt-build and the bundle.
FROM base AS rtx
COPY --from=plans /models /models
USER app
WORKDIR /home/app
CMD ["generate", "/models/model", "--prompt", "a lighthouse at dusk"]
