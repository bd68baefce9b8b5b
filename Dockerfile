FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN python -m venv /opt/shunter
COPY . /source
RUN /opt/shunter/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/shunter /opt/shunter
# A Hugging Face Space runs as user 1000, and forwards port 7860.
RUN useradd --create-home --uid 1000 shunter && install --directory --owner shunter /data
USER 1000
ENV PATH=/opt/shunter/bin:$PATH \
    HF_HOME=/data \
    XDG_CACHE_HOME=/data/cache \
    SHUNTER_HOST=0.0.0.0 \
    SHUNTER_PORT=7860 \
    SHUNTER_MODEL=smollm2-135m
EXPOSE 7860
ENTRYPOINT ["shunter"]
CMD ["serve"]
