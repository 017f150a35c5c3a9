# docker build -t tokenmill .            Add --build-arg EXTRAS=cuda,ray,redis as needed.
# docker run -p 127.0.0.1:8000:8000 -v tokenmill:/home/tokenmill/.cache tokenmill MODEL
FROM python:3.12-slim-bookworm AS base

FROM base AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=""
COPY . /src
RUN python -m venv /opt/tokenmill \
    && /opt/tokenmill/bin/pip install --no-cache-dir "/src${EXTRAS:+[$EXTRAS]}"

FROM base
ARG EXTRAS=""
# Triton and torch.compile call a compiler while they run.
RUN case "$EXTRAS" in *cuda* | *torch*) \
        apt-get update && apt-get install -y --no-install-recommends g++ \
        && rm -rf /var/lib/apt/lists/* ;; \
    esac
RUN useradd --create-home --uid 1000 tokenmill && install -d -o tokenmill /home/tokenmill/.cache
COPY --from=build /opt/tokenmill /opt/tokenmill
ENV PATH=/opt/tokenmill/bin:$PATH
USER 1000
WORKDIR /home/tokenmill
EXPOSE 8000
ENTRYPOINT ["tokenmill", "serve", "--host", "0.0.0.0"]
CMD ["--help"]
