probes:
  # Replace this with requests that your app really sends.
  - id: extract_invoice
    system: Reply with JSON only.
    prompt: |
      Extract `total` and `due_date` (YYYY-MM-DD) from this invoice:
      Invoice 2041. Twelve desk lamps. Total $1,240.50, payable by 1 July 2026.
    checks:
      - valid_json
      - has_keys: [total, due_date]
