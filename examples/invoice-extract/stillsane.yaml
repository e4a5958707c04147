targets:
  - name: prod
    base_url: ${PROVIDER_URL}
    model: invoice-reader
    api_key_env: PROVIDER_API_KEY

probes:
  - id: extract_invoice
    system: Reply with JSON only.
    prompt: |
      Extract `total` and `due_date` from this invoice:
      Invoice 2041. Twelve desk lamps. Total $1,240.50, payable by 1 July 2026.
    checks:
      - valid_json
      - has_keys: [total, due_date]

  - id: classify_document
    prompt: "Is this an invoice, a quote or a receipt? One word: Total $1,240.50, payable by 1 July 2026."
    strategy: lenient

embedder: hashing # needs no download; remove this line for MiniLM
