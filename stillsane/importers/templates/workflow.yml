name: stillsane

on:
  # Every morning. GitHub delays the runs that are set for the top of the hour.
  schedule:
    - cron: "17 6 * * *"
  pull_request:
    paths: # add the files that prompt_file and system_file name
      - stillsane.yaml
      - .stillsane/**
  # "Run workflow" with `baseline` captures the first baseline, and accepts a change later.
  workflow_dispatch:
    inputs:
      command:
        description: Check for drift, capture a new baseline, or compare two targets
        type: choice
        options: [check, baseline, compare]
      probes:
        description: Probe ids, separated by commas. Empty means all
      targets:
        description: Target names, likewise. To compare, the current one and then the one to try
      accept-failing-checks:
        description: Capture the baseline even where it fails a probe's checks
        type: boolean

permissions: {}

concurrency:
  # A new run cancels one that waits in its group, so a check must not share one with a baseline.
  group: ${{ github.workflow }}-${{ github.ref }}-${{ inputs.command || 'check' }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  canary:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      actions: read # how earlier runs ended, should the cache lose them
      contents: write # the branch that carries a new baseline
      issues: write # the drift issue
      pull-requests: write # the comment, and the baseline's pull request
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: OWNER/stillsane@v0
        with:
          command: ${{ inputs.command }}
          probes: ${{ inputs.probes }}
          targets: ${{ inputs.targets }}
          accept-failing-checks: ${{ inputs.accept-failing-checks }}
        env:
          PROVIDER_API_KEY: ${{ secrets.PROVIDER_API_KEY }}
