# OWNER is the account that hosts stillsane, and VERSION one of its releases.
# Rebuild when the config or a baseline changes.
FROM ghcr.io/OWNER/stillsane:VERSION
WORKDIR /canary
COPY stillsane.yaml ./
COPY .stillsane/baselines .stillsane/baselines
