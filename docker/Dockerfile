# The same release as the gpu extra in pyproject.toml.
FROM vllm/vllm-openai:v0.36.0

RUN --mount=type=bind,target=/src sh /src/docker/install.sh /src

# The base image's unprivileged user. A new volume takes the owner of the folder that it covers.
USER 2000:0
WORKDIR /home/vllm
ENV HOME=/home/vllm \
    HF_HOME=/home/vllm/weights \
    TRITON_CACHE_DIR=/home/vllm/.cache/triton
RUN mkdir -p /home/vllm/weights /home/vllm/.cache /home/vllm/.steerline/vectors

EXPOSE 8000
ENTRYPOINT ["steerline"]
