# `stillsane schema config` prints every key that this file takes.

targets:
  - name: prod
    type: openai_compatible # or openai_responses, anthropic, gemini, bedrock, http, command
    base_url: https://api.openai.com/v1
    model: gpt-5.4-mini
    api_key_env: PROVIDER_API_KEY # the name of the variable, never the key itself

# alerts:
#   slack_webhook: ${SLACK_WEBHOOK}
#   realert_every: 7d

