"""A Gradio chat app whose answer is the content of a file. Prints its origin."""

import sys
from pathlib import Path

import gradio

ANSWER_PATH = Path(sys.argv[1])


def stream_answer(message, history):
    answer = ANSWER_PATH.read_text()
    yield answer[:9]
    yield answer


app = gradio.ChatInterface(stream_answer, api_name="chat", analytics_enabled=False, concurrency_limit=None)
_, url, _ = app.launch(server_name="127.0.0.1", quiet=True, prevent_thread_lock=True, ssr_mode=False)
print(url.rstrip("/"), flush=True)
app.block_thread()
