targets:
  - name: agent
    type: http
    base_url: ${AGENT_URL}
    path: /invoke
    body:
      input: "{{prompt}}"
    response_path: messages.-1.content
    tool_calls_path: messages

probes:
  - id: refund
    prompt: The lamp from order A-1042 arrived broken. Please refund it.
    checks:
      - calls_tool: verify_user

  - id: track
    prompt: Where is order A-1042?
    checks:
      - never_calls_tool: refund

embedder: hashing # needs no download; remove this line for MiniLM
