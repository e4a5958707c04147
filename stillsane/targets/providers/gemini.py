"""Google's generateContent API."""

from base64 import b64encode
from itertools import zip_longest

from stillsane.config.document import Attachment
from stillsane.config.schema.probe import Probe, Turn
from stillsane.core.json_values import (
    get_count,
    get_objects,
    get_text,
    get_value,
    parse_json_or_text,
    read_path,
    to_text,
)
from stillsane.http.request import Request
from stillsane.targets.base import (
    TOP_LOGPROB_COUNT,
    Json,
    VerificationOptions,
    VertexModelApi,
    build_history,
    encode_base64,
    get_response_schema,
    group_by_role,
    is_json_requested,
    omit_empty,
    require_keys,
)
from stillsane.targets.response_builder import SampleBuilder

# Gemini 3 and later require a signature on each earlier call. Scripted calls use Google's placeholder.
_SIGNATURE = {"thoughtSignature": b64encode(b"skip_thought_signature_validator").decode()}
_PARTIAL_ARGUMENT_KEYS = ("stringValue", "numberValue", "boolValue")
_UNSIGNED_MODELS = ("gemini-1", "gemini-2")


class Gemini(VertexModelApi):
    default_base_url = "https://generativelanguage.googleapis.com"
    key_header = "x-goog-api-key"
    publisher = "google"
    verification = VerificationOptions(
        logprobs_fields={"responseLogprobs": True, "logprobs": TOP_LOGPROB_COUNT},
        accepts_seed=True,
        options_key="generationConfig",
        minimal_reasoning=(
            {"thinkingConfig": {"thinkingBudget": 0}},
            {"thinkingConfig": {"thinkingLevel": "MINIMAL"}},
            {"thinkingConfig": {"thinkingLevel": "LOW"}},
        ),
    )

    def translate_probe(self, probe: Probe) -> Request:
        tool_names = {call.id: call.name for turn in build_history(probe) for call in turn.tool_calls}
        is_unsigned = (self.target.model or "").removeprefix("models/").startswith(_UNSIGNED_MODELS)
        signature = {} if is_unsigned else _SIGNATURE
        contents = group_by_role(
            probe, lambda turn: _build_parts(turn, tool_names, signature), _build_file_part
        )
        declarations = [
            omit_empty(name=tool.name, description=tool.description, parametersJsonSchema=tool.parameters)
            for tool in probe.tools
        ]
        body = omit_empty(
            contents=[
                {"role": "model" if is_model else "user", "parts": parts} for is_model, parts in contents
            ],
            systemInstruction={"parts": [{"text": probe.system}]} if probe.system else None,
            tools=[{"functionDeclarations": declarations}] if declarations else None,
            toolConfig=_build_tool_config(probe),
            generationConfig=omit_empty(
                temperature=self.target.temperature,
                maxOutputTokens=self.target.max_tokens,
                responseMimeType="application/json" if is_json_requested(probe) else None,
                responseJsonSchema=get_response_schema(probe),
            ),
        )
        action = "streamGenerateContent?alt=sse" if self.target.stream else "generateContent"
        return self.build_post(self.add_version("/v1beta", self.build_model_path(action)), body)

    @classmethod
    def read_response(cls, document: Json, builder: SampleBuilder) -> None:
        require_keys(document, "candidates", "promptFeedback")
        cls.read_chunk(document, builder)

    @classmethod
    def read_chunk(cls, chunk: Json, builder: SampleBuilder) -> None:
        for candidate in get_objects(chunk, "candidates.0"):
            for part in get_objects(candidate, "content.parts.*"):
                _read_part(part, builder)
            _read_grounding(candidate, builder)
            _read_logprobs(candidate.get("logprobsResult"), builder)
            builder.set_finish(get_text(candidate, "finishReason"))
        if reason := get_text(chunk, "promptFeedback.blockReason"):
            builder.set_finish(reason, "blocked")
        usage = chunk.get("usageMetadata")
        completion_tokens = get_count(usage, "candidatesTokenCount", "thoughtsTokenCount")
        builder.set_fields(
            model_id=get_text(chunk, "modelVersion"),
            reply_id=get_text(chunk, "responseId"),
            prompt_tokens=get_count(usage, "promptTokenCount", "toolUsePromptTokenCount"),
            cached_prompt_tokens=get_count(usage, "cachedContentTokenCount"),
            completion_tokens=completion_tokens,
            # Google omits a count that is zero.
            reasoning_tokens=completion_tokens and (get_count(usage, "thoughtsTokenCount") or 0),
        )


def _read_part(part: Json, builder: SampleBuilder) -> None:
    if isinstance(call := part.get("functionCall"), dict):
        _read_call(call, builder)
    elif code := part.get("executableCode"):
        arguments = omit_empty(language=get_value(code, "language"), code=get_value(code, "code"))
        builder.add_call("code_execution", to_text(arguments), server_side=True)
    elif (result := part.get("codeExecutionResult")) and builder.calls:
        if (outcome := get_text(result, "outcome")) not in ("", "OUTCOME_OK"):
            builder.fail_call(next(reversed(builder.calls)), get_text(result, "output") or outcome)
    elif call := part.get("toolCall"):
        builder.add_call(
            get_text(call, "toolType").lower().removesuffix("_web"), get_text(call, "args"), server_side=True
        )
    elif not part.get("thought"):
        builder.add_text(to_text(part.get("text")))


def _read_call(call: Json, builder: SampleBuilder) -> None:
    """Vertex can stream a call: its name first, then parts that each set or extend one argument."""
    if name := get_text(call, "name"):
        builder.add_call(name, to_text(call.get("args") or None))
    for partial_argument in get_objects(call, "partialArgs.*") if builder.calls else ():
        builder.add_argument(
            get_text(partial_argument, "jsonPath"), get_value(partial_argument, *_PARTIAL_ARGUMENT_KEYS)
        )


def _read_grounding(candidate: Json, builder: SampleBuilder) -> None:
    """Older models do not report the calls of server-side tools, so infer them from their results."""
    grounding = candidate.get("groundingMetadata")
    arguments_by_tool = {
        "google_search": omit_empty(queries=get_value(grounding, "webSearchQueries")),
        "url_context": omit_empty(urls=read_path(candidate, "urlContextMetadata.urlMetadata.retrievedUrl")),
    }
    if get_value(grounding, "groundingChunks.retrievedContext.fileSearchStore"):
        arguments_by_tool["file_search"] = omit_empty(queries=get_value(grounding, "retrievalQueries"))
    for name, arguments in arguments_by_tool.items():
        if (arguments or name == "file_search") and all(call.name != name for call in builder.calls.values()):
            builder.add_call(name, to_text(arguments), server_side=True)
    citations = get_objects(candidate, "citationMetadata.*.*")
    for source in get_objects(grounding, "groundingChunks.*.*") + citations:
        uri = get_text(source, "uri")
        # A search result's URI is a redirect that changes with every call.
        is_stable = uri and "/grounding-api-redirect/" not in uri
        builder.add_citation(uri if is_stable else get_text(source, "title", "domain", "fileSearchStore"))


def _read_logprobs(result: object, builder: SampleBuilder) -> None:
    positions = zip_longest(get_objects(result, "chosenCandidates.*"), get_objects(result, "topCandidates.*"))
    for sampled_token, top in positions:
        choices = [sampled_token or {}, *get_objects(top, "candidates.*")]
        builder.add_token([(choice.get("token"), choice.get("logProbability", 0)) for choice in choices])


def _build_tool_config(probe: Probe) -> Json | None:
    if not (probe.tools and probe.tool_choice):
        return None
    mode = {"auto": "AUTO", "none": "NONE", "required": "ANY"}.get(probe.tool_choice)
    config = {"mode": mode} if mode else {"mode": "ANY", "allowedFunctionNames": [probe.tool_choice]}
    return {"functionCallingConfig": config}


def _build_file_part(file: Attachment) -> Json:
    return {"inlineData": {"mimeType": file.media_type, "data": encode_base64(file)}}


def _build_parts(turn: Turn, tool_names: dict[str | None, str], signature: Json) -> list[Json]:
    if turn.role == "tool":
        result = parse_json_or_text(turn.content)
        response = result if isinstance(result, dict) else {"output": result}
        return [{"functionResponse": {"name": tool_names.get(turn.tool_call_id), "response": response}}]
    text = [{"text": turn.content}] if turn.content else []
    calls = [
        {"functionCall": {"name": call.name, "args": call.arguments}} | signature for call in turn.tool_calls
    ]
    return [*text, *calls]
