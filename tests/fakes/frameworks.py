"""One refund agent, built with real frameworks and served by uvicorn. Only the model is scripted."""

import asyncio
import hashlib
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated
from uuid import uuid4

import uvicorn
from fastapi import BackgroundTasks, Depends, FastAPI, Form, HTTPException, Request, UploadFile
from fastapi.security import OAuth2PasswordBearer

CLIENT_SECRET = "client-secret-1234"
CALLS_PER_TOKEN = 40


@dataclass
class Script:
    """The scripted model's behaviour and the app's state."""

    amount: int = 20
    database_is_up: bool = True
    remaining_calls: dict = field(default_factory=dict)
    threads: set = field(default_factory=set)

    @property
    def arguments(self):
        return {"order": "A-1042", "amount": self.amount}


@contextmanager
def serve_app(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def build_support_app(script):
    """An expiring token, threads, a job queue and an upload."""
    app, jobs = FastAPI(), {}

    async def require_token(token: Annotated[str, Depends(OAuth2PasswordBearer("/token"))]):
        if not script.remaining_calls.get(token):
            raise HTTPException(401, "The token has expired")
        script.remaining_calls[token] -= 1

    private = {"dependencies": [Depends(require_token)]}

    @app.post("/token")
    async def create_token(client_secret: Annotated[str, Form()]):
        if client_secret != CLIENT_SECRET:
            raise HTTPException(401, "Unknown client")
        script.remaining_calls[token := uuid4().hex] = CALLS_PER_TOKEN
        return {"access_token": token, "token_type": "bearer", "expires_in": 3600}

    @app.post("/threads", status_code=201, **private)
    async def open_thread():
        script.threads.add(thread := uuid4().hex)
        return {"id": thread}

    @app.delete("/threads/{thread}", status_code=204, **private)
    async def close_thread(thread: str):
        script.threads.remove(thread)

    @app.post("/threads/{thread}/messages", status_code=202, **private)
    async def post_message(thread: str, message: dict, queue: BackgroundTasks):
        async def run_job():
            await asyncio.sleep(0.03)
            jobs[job] = {"status": "done", "result": {"text": f"I refunded ${script.amount}. Ref {thread}."}}

        jobs[job := message["message_id"]] = {"status": "queued"}
        queue.add_task(run_job)
        return {"job_id": job}

    @app.get("/jobs/{job}", **private)
    async def get_job(job: str):
        return jobs[job]

    @app.post("/extract")
    async def extract(file: UploadFile, question: Annotated[str, Form()]):
        digest = hashlib.sha256(await file.read()).hexdigest()[:6]
        return {"file": [file.filename, file.content_type, digest], "asked": question, "total": script.amount}

    return app


def build_pydantic_ai_app(script):
    from pydantic_ai import Agent, ModelRetry
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel
    from pydantic_ai.ui.ag_ui import AGUIAdapter

    def has_result(messages):
        return any(part.part_kind in ("tool-return", "retry-prompt") for part in messages[-1].parts)

    async def generate_response(messages, info):
        return ModelResponse(
            [TextPart("Done.") if has_result(messages) else ToolCallPart("refund", script.arguments)]
        )

    async def stream(messages, info):
        if has_result(messages):
            yield "Do"
            yield "ne."
        else:
            arguments = json.dumps(script.arguments)
            yield {0: DeltaToolCall("refund", arguments[:9])}
            yield {0: DeltaToolCall(json_args=arguments[9:])}

    app, agent = FastAPI(), Agent(FunctionModel(generate_response, stream_function=stream))

    @agent.tool_plain
    async def refund(order: str, amount: int) -> str:
        if not script.database_is_up:
            raise ModelRetry("db down")
        return "refunded"

    @app.post("/json")
    async def run_as_json(body: dict):
        result = await agent.run(body["prompt"])
        return {"output": result.output, "messages": json.loads(result.all_messages_json())}

    @app.post("/ag-ui")
    async def run_as_events(request: Request):
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    return app


def build_langgraph_app(script):
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    async def refund(order: str, amount: int) -> str:
        """Refunds an order."""
        if not script.database_is_up:
            raise ConnectionError("db down")
        return "refunded"

    async def call_model(state):
        call = {"name": "refund", "args": script.arguments, "id": uuid4().hex}
        has_result = state["messages"][-1].type == "tool"
        return {"messages": [AIMessage("Done.") if has_result else AIMessage("", tool_calls=[call])]}

    graph = StateGraph(MessagesState)
    graph.add_node("model", call_model).add_node("tools", ToolNode([refund], handle_tool_errors=True))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    app, agent = FastAPI(), graph.compile()

    @app.post("/invoke")
    async def invoke(state: dict):
        return await agent.ainvoke(state)

    return app
