# Save as .gitlab-ci.yml, add a pipeline schedule, and set PROVIDER_API_KEY as a masked variable.
stillsane:
  image:
    name: ghcr.io/OWNER/stillsane:v0
    entrypoint: [""]
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
  resource_group: stillsane
  cache:
    key: stillsane-history
    paths: [.stillsane/history.sqlite]
    when: always
  script:
    - stillsane check --html stillsane.html
  allow_failure:
    exit_codes: [2] # a warning
  artifacts:
    when: always
    access: developer # the report quotes the model
    paths: [stillsane.html]
