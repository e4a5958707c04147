name: self-test

# Builds this commit's Action on a real runner, and has it catch a change in a one-file endpoint.
on:
  push:
    branches: [main]
  pull_request:

permissions: {}

concurrency:
  group: self-test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  self-test:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Serve an answer where the container can reach it
        run: |
          gateway=$(docker network inspect bridge --format '{{(index .IPAM.Config 0).Gateway}}')
          mkdir served
          echo "You can return it within 30 days." > served/answer.txt
          python3 -m http.server 8080 --bind "$gateway" --directory served > server.log 2>&1 &
          cat > stillsane.yaml <<CONFIG
          targets: [{name: file, type: http, method: GET, base_url: "http://$gateway:8080", path: "/answer.txt?q={{prompt}}"}]
          probes: [{id: refunds, prompt: "Can I return this?"}]
          CONFIG
      - uses: ./
        with:
          command: baseline
          deliver: none
      - name: The same answer passes
        uses: ./
        with:
          against-stale: false
          fail-on: warn,error
          issue: false
          comment: false
      - run: echo "You can return it within 14 days." > served/answer.txt
      - name: Another answer drifts
        id: canary
        uses: ./
        with:
          against-stale: false
          fail-on: none
          issue: false
          comment: false
      - env:
          LEVEL: ${{ steps.canary.outputs.level }}
          REPORT: ${{ steps.canary.outputs.report-json }}
        run: test "$LEVEL" = drift && test -O "$REPORT"
