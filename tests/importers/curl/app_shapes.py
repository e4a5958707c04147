"""Apps on loopback, each with the curl command that its user would copy. Only the models are scripted.

FastAPI, pydantic-ai and LangGraph are the real frameworks. The routes named after a platform imitate its
wire format.
"""

import json
from dataclasses import dataclass, field
from itertools import cycle
from typing import Annotated
from uuid import uuid4

from fastapi import Depends, FastAPI, Form, Header, HTTPException, Request, Response, UploadFile
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBasic, HTTPBasicCredentials
from pydantic import BaseModel

TOKEN = "test-token-0123456789"
QUESTION = "What's your returns policy?"
ANSWER = "You can return any item within {days} days, with its receipt."
CHAT_ID = "7b0c6a52-3d1e-4f7a-9c55-0e2d8b1a4f63"


@dataclass
class Shape:
    # `ORIGIN` stands for the server's origin.
    command: str
    variables: dict = field(default_factory=dict)
    # Text that `init` must show besides the answer.
    preview: str = ""


BROWSER_MESSAGE = {"id": "hN3kq0ZrT8vWx1Ab", "role": "user", "parts": [{"type": "text", "text": QUESTION}]}
BROWSER_BODY = {"id": CHAT_ID, "messages": [BROWSER_MESSAGE], "trigger": "submit-message"}
BROWSER_COMMAND = rf"""curl 'ORIGIN/api/chat' \
  -H 'accept: */*' \
  -H 'authorization: Bearer {TOKEN}' \
  -H 'content-type: application/json' \
  -b 'sid=test-cookie-0123456789' \
  -H 'sec-ch-ua-mobile: ?0' \
  --data-raw $'{json.dumps(BROWSER_BODY).replace("'", "\\'")}' \
  --compressed"""
BROWSER_VARIABLES = {"APP_TOKEN": TOKEN, "APP_COOKIE": "sid=test-cookie-0123456789"}


def build_command(path, body, options=""):
    escaped = json.dumps(body).replace("'", "'\\''")
    return f"curl -X POST 'ORIGIN{path}' {options} -H 'Content-Type: application/json' \\\n  -d '{escaped}'"


MESSAGES = [{"role": "user", "content": QUESTION}]
BEARER = f"-H 'Authorization: Bearer {TOKEN}'"
RUN_INPUT = {
    "threadId": CHAT_ID,
    "runId": CHAT_ID,
    "state": {},
    "tools": [],
    "context": [],
    "forwardedProps": {},
}
SHAPES = {
    "fastapi-json-cmd": Shape(
        'curl ^"ORIGIN/ask^" ^\n  -H ^"content-type: application/json^" ^\n'
        f'  -H ^"x-api-key: {TOKEN}^" ^\n'
        rf'  --data-raw ^"^{{^\^"question^\^":^\^"{QUESTION}^\^",^\^"tenant^\^":^\^"north^\^"^}}^"',
        {"APP_API_KEY": TOKEN},
        "Sources:    returns.md",
    ),
    "fastapi-form-login": Shape(
        f'curl ORIGIN/form -u ada:{TOKEN} --data-urlencode "message={QUESTION}"',
        {"APP_USER": "ada", "APP_PASSWORD": TOKEN},
    ),
    "fastapi-upload-postman": Shape(
        "curl --location 'ORIGIN/upload' \\\n--form 'file=@\"policy.pdf\"' \\\n--form 'question=\"Returns?\"'"
    ),
    "fastapi-get-sse": Shape(f"curl -N 'ORIGIN/stream?q=Any%20returns%3F&key={TOKEN}'", {"APP_KEY": TOKEN}),
    "fastapi-text-powershell": Shape(
        """curl.exe ORIGIN/text `\n  -H 'Content-Type: text/plain' `\n  -d 'What''s your returns policy?'"""
    ),
    "pydantic-ai-vercel-browser": Shape(BROWSER_COMMAND, BROWSER_VARIABLES, "Tool calls: get_policy"),
    "pydantic-ai-ag-ui": Shape(
        build_command("/ag-ui", {**RUN_INPUT, "messages": [{"id": CHAT_ID, **MESSAGES[0]}]}),
        preview="Tool calls: get_policy",
    ),
    "pydantic-ai-json": Shape(
        build_command("/agent", {"prompt": QUESTION}), preview="Tool calls: get_policy"
    ),
    "langgraph": Shape(build_command("/graph", {"messages": MESSAGES})),
    "fastapi-job": Shape(build_command("/jobs", {"text": QUESTION})),
    "graphql": Shape(
        build_command(
            "/graphql", {"query": "query($q: String!) { ask(q: $q) { text } }", "variables": {"q": QUESTION}}
        )
    ),
    "dify": Shape(
        build_command(
            "/v1/chat-messages",
            {
                "inputs": {},
                "query": QUESTION,
                "response_mode": "streaming",
                "conversation_id": "",
                "user": "u-1",
            },
            "-H 'Authorization: Bearer {api_key}'",
        ),
        {"APP_TOKEN": TOKEN},
    ),
    "flowise": Shape(
        build_command(f"/api/v1/prediction/{CHAT_ID}", {"question": QUESTION, "streaming": True})
    ),
    "n8n": Shape(
        build_command("/webhook/chat", {"action": "sendMessage", "sessionId": "s1", "chatInput": QUESTION})
    ),
    "ai-sdk-4": Shape(build_command("/api/chat-v4", {"id": CHAT_ID, "messages": MESSAGES})),
    "openai-compatible": Shape(
        build_command("/v1/chat/completions", {"model": "m", "messages": MESSAGES}, BEARER),
        {"PROVIDER_API_KEY": TOKEN},
    ),
}


def run_journey(workspace, shape, origin, set_days):
    """Assert that the command leads to a baseline, PASS and then DRIFT, with no edit to the config."""
    set_days(30)
    (workspace.path / "policy.pdf").write_bytes(b"%PDF-1.4\n")
    (workspace.path / "request.txt").write_text(shape.command.replace("ORIGIN", origin), encoding="utf-8")
    # A command with an example value in place of the key needs the variable at once.
    init_variables = {} if TOKEN in shape.command else shape.variables
    process = workspace.run("init", "--from-curl", "request.txt", "--embedder", "hashing", env=init_variables)
    assert process.returncode == 0, process.stderr
    assert f"Answer:     {ANSWER.format(days=30)}" in process.stdout and shape.preview in process.stdout
    assert all(f"export {name}=" in process.stdout for name in shape.variables)

    assert workspace.run_json("baseline", env=shape.variables)["level"] == "pass"
    assert workspace.run_json("check", env=shape.variables)["level"] == "pass"
    set_days(14)
    report = workspace.run_json("check", env=shape.variables)
    assert report["level"] == "drift" and "14 days" in report["probes"][0]["now"]["text"]
    stored = [(workspace.path / "stillsane.yaml").read_bytes(), *workspace.read_state_files().values()]
    assert not any(TOKEN.encode() in content for content in stored)


class Question(BaseModel):
    question: str
    tenant: str


def build_app(policy):
    """`policy["days"]` is the fact in every answer."""
    app, session_ids = FastAPI(), set()

    def get_answer():
        return ANSWER.format(**policy)

    def list_tokens():
        return [get_answer()[:9], get_answer()[9:]]

    def check_token(value):
        if value.removeprefix("Bearer ") != TOKEN:
            raise HTTPException(401, "Unknown token")

    def stream_events(events):
        return StreamingResponse(
            (f"data: {json.dumps(event)}\n\n" for event in events), media_type="text/event-stream"
        )

    @app.post("/ask")
    async def handle_json(body: Question, x_api_key: Annotated[str, Header()]):
        check_token(x_api_key)
        data = {
            "answer": get_answer(),
            "sources": [{"source": "returns.md", "text": "Returns need a receipt."}],
        }
        return {"request_id": uuid4(), "question": body.question, "data": data}

    @app.post("/form")
    async def handle_form(
        message: Annotated[str, Form()], login: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())]
    ):
        check_token(login.password)
        return {"id": uuid4(), "reply": get_answer()}

    @app.post("/upload")
    async def handle_upload(file: UploadFile, question: Annotated[str, Form()]):
        return {"filename": file.filename, "result": get_answer()}

    @app.get("/stream")
    async def stream_tokens(q: str, key: str):
        check_token(key)
        return stream_events({"token": token} for token in list_tokens())

    @app.post("/text")
    async def stream_text():
        return StreamingResponse(iter(list_tokens()), media_type="text/plain")

    @app.post("/jobs", status_code=202)
    async def create_job(response: Response):
        response.headers["location"] = f"/jobs/{uuid4()}"
        return {"status": "queued"}

    @app.get("/jobs/{job_id}")
    async def get_job(job_id: str):
        return {"id": job_id, "status": "done", "result": {"text": get_answer()}}

    @app.post("/graphql")
    async def resolve_query():
        return {"data": {"ask": {"text": get_answer()}}}

    @app.post("/v1/chat-messages")
    async def stream_dify(authorization: Annotated[str, Header()]):
        check_token(authorization)
        ids = {"conversation_id": str(uuid4()), "message_id": str(uuid4())}
        events = [{"event": "message", **ids, "answer": token} for token in list_tokens()]
        return stream_events(
            [*events, {"event": "message_end", **ids, "metadata": {"usage": {"prompt_tokens": 40}}}]
        )

    @app.post(f"/api/v1/prediction/{CHAT_ID}")
    async def stream_flowise():
        events = [{"event": "token", "data": token} for token in list_tokens()]
        metadata = {"event": "metadata", "data": {"chatId": str(uuid4()), "question": QUESTION}}
        return stream_events(
            [{"event": "start", "data": ""}, *events, metadata, {"event": "end", "data": "[DONE]"}]
        )

    @app.post("/webhook/chat")
    async def stream_n8n(body: dict):
        tokens = ["You asked that before."] if body["sessionId"] in session_ids else list_tokens()
        session_ids.add(body["sessionId"])
        items = [
            {"type": "begin"},
            *({"type": "item", "content": token} for token in tokens),
            {"type": "end"},
        ]
        return StreamingResponse((json.dumps(item) + "\n" for item in items), media_type="application/json")

    @app.post("/api/chat-v4")
    async def stream_data_protocol():
        frames = [
            ("f", {"messageId": str(uuid4())}),
            *zip(cycle("0"), list_tokens()),
            ("d", {"finishReason": "stop"}),
        ]
        lines = (f"{code}:{json.dumps(value)}\n" for code, value in frames)
        return StreamingResponse(lines, media_type="text/plain", headers={"x-vercel-ai-data-stream": "v1"})

    @app.post("/v1/chat/completions")
    async def complete_chat(authorization: Annotated[str, Header()]):
        check_token(authorization)
        choice = {"message": {"role": "assistant", "content": get_answer()}, "finish_reason": "stop"}
        return {"id": uuid4(), "model": "m", "choices": [choice]}

    add_pydantic_ai_routes(app, get_answer, check_token)
    add_langgraph_route(app, get_answer)
    return app


def add_pydantic_ai_routes(app, get_answer, check_token):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel
    from pydantic_ai.ui.ag_ui import AGUIAdapter
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter

    def get_tool_result(messages):
        return next((part.content for part in messages[-1].parts if part.part_kind == "tool-return"), None)

    async def generate_response(messages, info):
        result = get_tool_result(messages)
        return ModelResponse([TextPart(result) if result else ToolCallPart("get_policy", {})])

    async def stream_response(messages, info):
        yield get_tool_result(messages) or {0: DeltaToolCall("get_policy", "{}")}

    agent = Agent(FunctionModel(generate_response, stream_function=stream_response))

    @agent.tool_plain
    async def get_policy() -> str:
        return get_answer()

    @app.post("/api/chat")
    async def stream_vercel(request: Request, authorization: Annotated[str, Header()]):
        check_token(authorization)
        return await VercelAIAdapter.dispatch_request(request, agent=agent)

    @app.post("/ag-ui")
    async def stream_ag_ui(request: Request):
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    @app.post("/agent")
    async def run_agent(body: dict):
        result = await agent.run(body["prompt"])
        return {"output": result.output, "messages": json.loads(result.all_messages_json())}


def add_langgraph_route(app, get_answer):
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph

    async def call_model(state):
        return {"messages": [AIMessage(get_answer())]}

    graph = StateGraph(MessagesState).add_node("model", call_model).add_edge(START, "model").compile()

    @app.post("/graph")
    async def invoke_graph(state: dict):
        return await graph.ainvoke(state)
