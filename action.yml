name: stillsane
description: Tells you when your deployed LLM app or agent stops behaving as it did when you approved it
branding:
  icon: activity
  color: yellow

inputs:
  command:
    description: What to run, one of `check`, `baseline`, `compare` and `status`
    default: check
  config:
    description: Path of the config, inside the workspace
    default: stillsane.yaml
  probes:
    description: Probe ids or globs, separated by commas or lines. Empty means all
  tags:
    description: Only the probes that have one of these tags, separated by commas or lines
  targets:
    description: Target names, separated by commas or lines. Empty means all. With `compare`, the current target and then the one to try
  label:
    description: Names a separate history and issue, such as one job of a matrix
  against-stale:
    description: Compare even where a probe was edited. `auto` is on for pull requests
    default: auto
  fail-on:
    description: Levels or kinds of change that fail the step, `stale`, or `none`
    default: drift,error
  block-on-open-drift:
    description: Fail a pull request while the default branch has open drift, unless it recaptures or mutes those probes
    default: "false"
  issue:
    description: Open, update and close the drift issue
    default: "true"
  comment:
    description: Keep one comment up to date on a pull request
    default: "true"
  excerpts:
    description: Show the model's own words. `auto` is off unless the repository is known to be private
    default: auto
  max-calls:
    description: Stop after this many calls
  max-cost:
    description: Stop after spending this many dollars
  deliver:
    description: Where a new baseline goes, one of `pull-request`, `commit` and `none`
    default: pull-request
  extend:
    description: With `baseline`, keep the present answers and add today's
    default: "false"
  restart:
    description: With `baseline`, discard the answers kept from an unfinished run
    default: "false"
  accept-failing-checks:
    description: With `baseline`, accept answers that mostly fail a declared check
    default: "false"
  model-only:
    description: With `baseline`, capture only the reference that verifies the model, and approve no answers
    default: "false"
  expect-every:
    description: With `status`, the longest acceptable time since the last check
    default: 36h
  github-token:
    description: The token for issues, comments and commits
    default: ${{ github.token }}

outputs:
  level:
    description: The verdict, one of `pass`, `warn`, `drift`, `error` and `skipped`
  exit-code:
    description: The command's exit code, whatever `fail-on` says
  run-id:
    description: The run's id in history
  report-json:
    description: Path of the JSON report
  report-html:
    description: Path of the HTML report
  junit:
    description: Path of the report as JUnit XML
  metrics:
    description: Path of the report as Prometheus text
  state-path:
    description: A folder to upload as an artifact, for `history`, `diff`, `calibrate` and `timeline`
  issue-number:
    description: The open drift issue, or else the open issue about failing checks
  pull-request-url:
    description: The pull request that carries a new baseline

runs:
  using: docker
  # A release replaces this with the published image, so that users pull and do not build.
  image: Dockerfile
