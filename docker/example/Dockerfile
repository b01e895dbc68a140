# Your own code on top of the image: docker build --tag mine docker/example
ARG BASE=hvdtrain:cuda
FROM ${BASE}

# For more packages:
#   USER 0
#   RUN pip install --no-cache-dir PACKAGE==VERSION
#   USER 1000:1000

# Not in /workspace, which a mount would hide.
COPY mlp.py /app/
COPY conf /app/conf
ENV PYTHONPATH=/app

CMD ["python", "-m", "hvdtrain", "--config-dir", "/app/conf", "model=mlp"]
