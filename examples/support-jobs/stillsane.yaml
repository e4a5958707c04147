targets:
  - name: support
    type: http
    base_url: ${APP_URL}
    oauth: {token_url: "${APP_URL}/token", client_id_env: CLIENT_ID, client_secret_env: CLIENT_SECRET}
    setup:
      - {path: /threads, save: {thread: id}}
    path: /threads/{{thread}}/messages
    body: {text: "{{prompt}}", message_id: "{{uuid}}"}
    save: {job: job_id}
    poll: {path: "/jobs/{{job}}", until: {status: done}, fail: {status: failed}}
    teardown:
      - {method: DELETE, path: "/threads/{{thread}}"}
    response_path: result.text

probes:
  - id: returns
    prompt: How long do I have to return a lamp?
  - id: shipping
    prompt: What does shipping cost?

embedder: hashing # needs no download; remove this line for MiniLM
