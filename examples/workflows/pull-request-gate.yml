# A strict pull request check. It fails on drift, on an edit without a new baseline, and while drift is open.
# It goes beside the main workflow. Take `pull_request` out of that one, or both pay for the same check.
name: stillsane gate

on:
  pull_request:
  merge_group:

permissions: {}

concurrency:
  group: stillsane-gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
      issues: read # the drift issue
      pull-requests: write # the comment
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: OWNER/stillsane@v0
        id: canary
        with:
          fail-on: drift,error,stale
          block-on-open-drift: true
        env:
          PROVIDER_API_KEY: ${{ secrets.PROVIDER_API_KEY }}
      - if: ${{ !cancelled() && steps.canary.outputs.state-path }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: stillsane
          path: ${{ steps.canary.outputs.state-path }}
