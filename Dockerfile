FROM python:3.14-slim-trixie

# A fixed folder, because the runner replaces HOME.
ENV STILLSANE_MODEL_DIR=/usr/local/share/stillsane

# The lock is complete. Without --no-deps, older pips reject it for not repeating extras.
COPY requirements.txt image/slim.sh /app/
RUN python -B -m pip install --no-cache-dir --no-compile --no-deps --require-hashes --only-binary :all: \
        -r /app/requirements.txt \
    && sh /app/slim.sh

COPY entrypoint.py /app/
COPY stillsane /app/stillsane
RUN echo /app > "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/stillsane.pth" \
    && python -m compileall -q /app

# A failed download must not end the job here, where nobody would be alerted. A run that needs the model
# tries again and reports it. Releases set REQUIRE_MODEL, so that a published image always has it.
ARG REQUIRE_MODEL=
RUN printf '#!/bin/sh\nexec python -I -m stillsane "$@"\n' > /usr/local/bin/stillsane \
    && chmod +x /usr/local/bin/stillsane \
    && mkdir -p "$STILLSANE_MODEL_DIR" \
    && { HOME=/tmp/download python -B -I -m stillsane.embedding \
        || { [ -z "$REQUIRE_MODEL" ] && chmod 1777 "$STILLSANE_MODEL_DIR"; }; } \
    && chmod -R a+rX /app "$STILLSANE_MODEL_DIR" \
    && rm -rf /tmp/download

# No shell, which would drop inputs with a hyphen. -I keeps checked-out files from shadowing imports.
ENTRYPOINT ["/usr/local/bin/python", "-I", "/app/entrypoint.py"]
