# A CPU image for local testing. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t kvrelay .
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN python -m venv /opt/kvrelay
WORKDIR /source
COPY constraints.txt .
# In a layer of its own, because it is by far the largest and changes least.
RUN /opt/kvrelay/bin/pip install --no-cache-dir -c constraints.txt torch
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE ./
COPY kvrelay kvrelay
RUN /opt/kvrelay/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.11-slim-bookworm
COPY --from=build /opt/kvrelay /opt/kvrelay
RUN useradd --create-home kvrelay && install -d -o kvrelay /models
USER kvrelay
ENV PATH=/opt/kvrelay/bin:$PATH HF_HOME=/models
EXPOSE 8000 50051
ENTRYPOINT ["kvrelay"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
