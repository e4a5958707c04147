# Watches a `type: bedrock` target with no stored key.
# In AWS, create a role that trusts GitHub's OIDC provider for this repository's default branch, and allow it
# bedrock:InvokeModel. Put its ARN in the repository variable AWS_ROLE_ARN.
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
      # Sets the AWS_* variables for the next step. They last an hour.
      - uses: aws-actions/configure-aws-credentials@61815dcd50bd041e203e49132bacad1fd04d2708 # v5.1.1
        with:
          role-to-assume: ${{ vars.AWS_ROLE_ARN }}
          aws-region: us-east-1
      - uses: OWNER/stillsane@v0
        with:
          command: ${{ inputs.command }}
          probes: ${{ inputs.probes }}
          accept-failing-checks: ${{ inputs.accept-failing-checks }}
