# With no probes, a check only verifies that the model is the same. A changed model is a warning,
# which would otherwise fail nothing and open no issue.
alerts:
  fail_on_warn: true
  # slack_webhook: ${SLACK_WEBHOOK}
