targets:
  - name: prod
    base_url: ${PROD_URL}
    model: my-model
    api_key_env: PROD_API_KEY
  - name: staging
    base_url: ${STAGING_URL}
    model: my-model
    api_key_env: STAGING_API_KEY
probes:
  - id: refund_policy
    prompt: Can I return an opened item?
history_dir: ${HISTORY_DIR}
alerts:
  notify: ${ALERT_ADDRESS}
