targets:
  - name: support
    type: http
    base_url: ${APP_URL}
    path: /chat
    body:
      question: "{{prompt}}"
    stream: sse
    response_path: "[event=token].text"
    sources_path: "[event=sources].data"

probes:
  - id: returns
    prompt: How long do I have to return a lamp?

  - id: shipping
    prompt: How long does delivery take?

embedder: hashing # needs no download; remove this line for MiniLM
