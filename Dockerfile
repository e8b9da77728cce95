FROM python:3.11-slim AS dependencies
RUN python3 -m venv /opt/latbench
COPY requirements.txt /opt/latbench/
# Of pyarrow, only the Parquet reader is used.
RUN /opt/latbench/bin/pip install --no-cache-dir --no-deps -r /opt/latbench/requirements.txt \
    && cd /opt/latbench/lib/python3.11/site-packages/pyarrow \
    && rm -rf include src tests ./*flight* \
    && /opt/latbench/bin/python -P -c "import pyarrow.compute, pyarrow.parquet"

# A layer of its own, so that a change to the source moves no dependency.
FROM dependencies AS application
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY loadgen loadgen
COPY operator operator
RUN /opt/latbench/bin/pip install --no-cache-dir --no-deps --no-warn-script-location --root /application .

FROM dependencies
COPY --from=application /application/opt/latbench /opt/latbench
# kopf asks for the user's name, which a numeric user has only through USER.
ENV PATH=/opt/latbench/bin:$PATH USER=latbench HOME=/tmp PYTHONUNBUFFERED=1
USER 10001:10001
ENTRYPOINT ["latbench"]
