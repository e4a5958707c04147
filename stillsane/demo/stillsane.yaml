targets:
  - name: prod
    base_url: ${PROVIDER_URL}
    model: support-assistant
    api_key_env: PROVIDER_API_KEY

probes:
  - id: delete_workspace
    prompt: Can I undo deleting a workspace?

  - id: refund_policy
    prompt: Can I get my money back?

embedder: hashing # needs no download; remove this line for MiniLM
