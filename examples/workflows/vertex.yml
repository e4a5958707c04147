# Watches a Vertex AI target that has `api_key_env: VERTEX_TOKEN`, with no stored key.
# In Google Cloud, let this repository act as a service account through Workload Identity Federation, and give
# that account roles/aiplatform.user. Put their names in the two repository variables below.
name: stillsane

on:
  schedule:
    - cron: "17 6 * * *"
  # "Run workflow" with `baseline` captures the first baseline, and accepts a change later.
  workflow_dispatch:
    inputs:
      command:
        description: Check for drift, or capture a new baseline
        type: choice
        options: [check, baseline]
      probes:
        description: Probe ids, separated by commas. Empty means all
      accept-failing-checks:
        description: Capture the baseline even where it fails a probe's checks
        type: boolean

permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}-${{ inputs.command || 'check' }}
  cancel-in-progress: false

jobs:
  canary:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      actions: read # how earlier runs ended, should the cache lose them
      contents: write # the branch that carries a new baseline
      id-token: write # the login
      issues: write # the drift issue
      pull-requests: write # the baseline's pull request
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      # The token lasts an hour.
      - id: google
        uses: google-github-actions/auth@7c6bc770dae815cd3e89ee6cdf493a5fab2cc093 # v3.0.0
        with:
          workload_identity_provider: ${{ vars.GCP_WORKLOAD_IDENTITY_PROVIDER }}
          service_account: ${{ vars.GCP_SERVICE_ACCOUNT }}
          token_format: access_token
          create_credentials_file: false
      - uses: OWNER/stillsane@v0
        with:
          command: ${{ inputs.command }}
          probes: ${{ inputs.probes }}
          accept-failing-checks: ${{ inputs.accept-failing-checks }}
        env:
          VERTEX_TOKEN: ${{ steps.google.outputs.access_token }}
