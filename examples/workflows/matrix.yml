# A large suite in shards. Each config has its own history and its own issue.
# The false-alarm rate is per config: with four, set `false_alarm_rate: 0.0025` in each to keep 1% in all.
name: stillsane shards

on:
  schedule:
    - cron: "17 6 * * *"
  # `baseline` captures every shard. An issue says what to put in `probes` to accept only its own.
  workflow_dispatch:
    inputs:
      command:
        description: Check for drift, or capture new baselines
        type: choice
        options: [check, baseline]
      probes:
        description: What an issue or a summary told you to paste. Empty means all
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
    strategy:
      fail-fast: false
      matrix:
        suite: [billing, onboarding, search, support]
    permissions:
      actions: read # how earlier runs ended, should the cache lose them
      contents: write # the branches that carry new baselines
      issues: write # the drift issues
      pull-requests: write # the baselines' pull requests
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: OWNER/stillsane@v0
        with:
          config: canary/${{ matrix.suite }}/stillsane.yaml
          command: ${{ inputs.command }}
          probes: ${{ inputs.probes }}
          accept-failing-checks: ${{ inputs.accept-failing-checks }}
        env:
          PROVIDER_API_KEY: ${{ secrets.PROVIDER_API_KEY }}
