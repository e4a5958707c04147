# Watches an Azure OpenAI target that has `api_key_env: AZURE_TOKEN` and no `api_key_header`, with no stored key.
# In Entra ID, give an app a federated credential for this repository's default branch, and the role Cognitive
# Services OpenAI User on the resource. Put its ids in the two repository variables below.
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
      - uses: azure/login@a457da9ea143d694b1b9c7c869ebb04ebe844ef5 # v2.3.0
        with:
          client-id: ${{ vars.AZURE_CLIENT_ID }}
          tenant-id: ${{ vars.AZURE_TENANT_ID }}
          allow-no-subscriptions: true
      # The token lasts about an hour.
      - id: entra
        run: |
          token=$(az account get-access-token --resource https://ai.azure.com --query accessToken --output tsv)
          echo "::add-mask::$token"
          echo "token=$token" >> "$GITHUB_OUTPUT"
      - uses: OWNER/stillsane@v0
        with:
          command: ${{ inputs.command }}
          probes: ${{ inputs.probes }}
          accept-failing-checks: ${{ inputs.accept-failing-checks }}
        env:
          AZURE_TOKEN: ${{ steps.entra.outputs.token }}
