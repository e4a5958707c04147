"""`claude -p`: the flags that isolate it, and its JSON result."""

import json
import re

from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ClaudeCodeTarget
from stillsane.core.errors import CallError, Cause
from stillsane.core.json_values import get_amount, get_count, get_objects, get_text, parse_json_or_text
from stillsane.core.sample import Sample
from stillsane.targets.http_errors import ContentBlockedError, classify_http_error
from stillsane.targets.providers.anthropic import read_usage
from stillsane.targets.response_builder import SampleBuilder

# A model writes a call as text if the tool is not available.
_LEAKED_CALL = re.compile(r"<(\w+:)?(function_calls>|invoke name=|tool_use>|tool_call>)")
_NOT_LOGGED_IN = re.compile(r"/login|not logged in|invalid api key", re.IGNORECASE)


def build_arguments(target: ClaudeCodeTarget, probe: Probe) -> list[str]:
    """The prompt goes on stdin, and every value after an `=`, since list flags consume later arguments."""
    # `--allowedTools` only pre-approves, and takes rules such as `Bash(git log:*)`. `--tools` restricts.
    tools = ",".join(dict.fromkeys(rule.partition("(")[0] for rule in target.allowed_tools))
    flags = [
        "-p",
        "--output-format=json",
        f"--tools={tools}",
        "--strict-mcp-config",
        "--setting-sources=",
        "--no-session-persistence",
        "--disable-slash-commands",
    ]
    if target.allowed_tools:
        flags += [f"--allowedTools={','.join(target.allowed_tools)}", "--permission-mode=dontAsk"]
    if target.model:
        flags.append(f"--model={target.model}")
    if probe.system:
        flags.append(f"--system-prompt={probe.system}")
    return flags


def read_result(output: str, errors: str, *, keep_raw: bool) -> Sample:
    results = get_objects(parse_json_or_text(output), "[type=result]")
    if not results:
        raise CallError(
            Cause.REJECTED,
            "`claude` ended without a result.",
            "Check that `claude -p hello` works here, and that it is up to date.",
            quote=errors.strip() or output,
        )
    result, builder = results[-1], SampleBuilder()
    if result.get("subtype") == "error_max_turns":
        builder.set_finish("error_max_turns")
    elif result.get("is_error") or result.get("subtype") != "success":
        message = get_text(result, "result", "errors.0", "subtype")
        status = get_count(result, "api_error_status") or (401 if _NOT_LOGGED_IN.search(message) else 500)
        if not isinstance(failure := classify_http_error(status, {}, message), ContentBlockedError):
            fix = "Check that `claude -p hello` works here: it may need a login, or have reached its limit."
            raise CallError(failure.cause, "`claude` reported an error.", fix, quote=message)
        failure.apply_to(builder)
    else:
        builder.add_text(_get_answer(result))
        builder.set_finish(get_text(result, "stop_reason"))

    read_usage(result, builder)
    builder.set_fields(
        model_id=_get_main_model(result),
        cost_usd=get_amount(result, "total_cost_usd"),
        raw=json.dumps(result) if keep_raw else None,
    )
    return builder.build_sample()


def _get_answer(result: dict[str, object]) -> str:
    answer = get_text(result, "result")
    if _LEAKED_CALL.search(answer):
        raise CallError(
            Cause.REJECTED,
            "`claude` wrote a tool call out as text, which is not an answer.",
            "Add the tool to `allowed_tools`, or reword the prompt so that it needs none.",
            quote=answer,
        )
    return answer


def _get_main_model(result: dict[str, object]) -> str | None:
    """Return the model with the highest cost. A smaller one may handle auxiliary calls."""
    usage = result.get("modelUsage")
    if not isinstance(usage, dict):
        return None
    return max(
        usage, key=lambda model: get_amount(usage[model], "costUSD", "outputTokens") or 0, default=None
    )
