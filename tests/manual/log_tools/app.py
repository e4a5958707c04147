"""An app that one tool logs. Runs in the tools' own environment: `app.py TOOL URL DIRECTORY < requests.json`.

Every exporter writes to DIRECTORY, and nothing but URL is called.
"""

import json
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

os.environ |= {
    "OPENAI_API_KEY": "none",
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LANGSMITH_TRACING": "false",
    "LANGFUSE_MEDIA_UPLOAD_ENABLED": "false",
}
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
LATEST = {"OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental"}


def create_span_exporter(directory):
    from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter

    return FileSpanExporter(directory / "spans.jsonl")


def create_tracer_provider(exporter):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter, max_export_batch_size=7))
    return provider


def create_openai_client(url):
    import openai

    client = openai.OpenAI(base_url=url, max_retries=0)
    return lambda request: (client.responses if "input" in request else client.chat.completions).create(
        **request
    )


def set_up_opentelemetry(url, directory, settings, console=False):
    os.environ |= settings
    from opentelemetry.exporter.otlp.json.file.log_exporter import FileLogExporter
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor
    from opentelemetry.sdk.logs import LoggerProvider
    from opentelemetry.sdk.logs.export import BatchLogRecordProcessor, ConsoleLogRecordExporter
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter

    if console:
        spans = ConsoleSpanExporter(out=(directory / "spans.log").open("w"))
        events = ConsoleLogRecordExporter(out=(directory / "events.log").open("w"))
    else:
        spans, events = create_span_exporter(directory), FileLogExporter(directory / "events.jsonl")
    loggers = LoggerProvider()
    # Small batches, so that one call's events are split between lines.
    loggers.add_log_record_processor(BatchLogRecordProcessor(events, max_export_batch_size=7))
    OpenAIInstrumentor().instrument(tracer_provider=create_tracer_provider(spans), logger_provider=loggers)
    return create_openai_client(url)


def set_up_openinference(url, directory):
    from openinference.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument(tracer_provider=create_tracer_provider(create_span_exporter(directory)))
    return create_openai_client(url)


def set_up_litellm(url, directory):
    import litellm
    from litellm.integrations.custom_logger import CustomLogger

    logged = threading.Semaphore(0)

    class ToFile(CustomLogger):
        def log_success_event(self, kwargs, response_obj, start_time, end_time):
            with (directory / "calls.jsonl").open("a") as file:
                print(json.dumps(kwargs["standard_logging_object"], default=str), file=file)
            logged.release()

        log_failure_event = log_success_event

    litellm.telemetry = False
    litellm.callbacks = [ToFile()]

    def send(request):
        call = litellm.responses if "input" in request else litellm.completion
        try:
            drain(request, call(**request, custom_llm_provider="openai", api_base=url, max_retries=0))
        finally:
            assert logged.acquire(timeout=60)
        return ()

    return send


def start_langfuse(url, directory):
    from langfuse import Langfuse

    return Langfuse(
        public_key="none", secret_key="none", base_url=url, span_exporter=create_span_exporter(directory)
    )


def set_up_langfuse_openai(url, directory):
    start_langfuse(url, directory)
    import langfuse.openai  # noqa: F401

    return create_openai_client(url)


def set_up_langfuse_langchain(url, directory):
    start_langfuse(url, directory)
    from langfuse.langchain import CallbackHandler

    return create_langchain_client(url, {"callbacks": [CallbackHandler()]})


def set_up_openinference_langchain(url, directory):
    from openinference.instrumentation.langchain import LangChainInstrumentor

    LangChainInstrumentor().instrument(
        tracer_provider=create_tracer_provider(create_span_exporter(directory))
    )
    return create_langchain_client(url, {})


def create_langchain_client(url, config):
    from langchain_core.output_parsers import StrOutputParser
    from langchain_openai import ChatOpenAI

    def send(request):
        model = ChatOpenAI(base_url=url, model=request["model"], max_retries=0, stream_usage=True)
        settings = {
            key: request[key] for key in ("tools", "tool_choice", "response_format") if key in request
        }
        # In a chain, so that other observations repeat the call's input.
        chain = model.bind(**settings) | StrOutputParser()
        return (chain.stream if request.get("stream") else chain.invoke)(request["messages"], config)

    return send


TOOLS = {
    "otel-events": lambda *where: set_up_opentelemetry(*where, {CAPTURE: "true"}),
    "otel-events-console": lambda *where: set_up_opentelemetry(*where, {CAPTURE: "true"}, console=True),
    "otel-spans": lambda *where: set_up_opentelemetry(*where, LATEST | {CAPTURE: "span_only"}),
    "otel-details": lambda *where: set_up_opentelemetry(*where, LATEST | {CAPTURE: "event_only"}),
    "otel-both": lambda *where: set_up_opentelemetry(*where, LATEST | {CAPTURE: "span_and_event"}),
    "otel-both-console": lambda *where: set_up_opentelemetry(
        *where, LATEST | {CAPTURE: "span_and_event"}, console=True
    ),
    "otel-no-text": lambda *where: set_up_opentelemetry(*where, {}),
    "openinference": set_up_openinference,
    "openinference-langchain": set_up_openinference_langchain,
    "litellm": set_up_litellm,
    "langfuse-openai": set_up_langfuse_openai,
    "langfuse-langchain": set_up_langfuse_langchain,
}


def drain(request, reply):
    if request.get("stream"):
        list(reply)


def main():
    import openai

    tool, url, directory = sys.argv[1:]
    send = TOOLS[tool](url, Path(directory))
    for request in json.load(sys.stdin):
        with suppress(openai.BadRequestError):
            drain(request, send(request))


if __name__ == "__main__":
    main()
