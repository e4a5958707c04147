# Fails, and so sends you GitHub's email, when the daily check has stopped running.
name: stillsane watchdog

on:
  schedule:
    - cron: "43 20 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: stillsane-watchdog

jobs:
  watchdog:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      actions: read # when the check last ran, should the cache lose that
      contents: read
      issues: read # likewise, while drift is open
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: OWNER/stillsane@v0
        with:
          command: status
          expect-every: 36h
