"""The requests that the app makes, and a model whose answers depend on every part of them."""

import json
import random
from collections import Counter

from tests.fakes.provider import Reply

MODEL, SERVED = "m", "m-2027-01"
PARCELS = range(12)
SCHEMA = {
    "type": "object",
    "properties": {"id": {"type": "string"}},
    "required": ["id"],
    "additionalProperties": False,
}
TRACK = {"name": "track", "description": "Finds a parcel.", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": TRACK}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "parcel", "schema": SCHEMA, "strict": True}}
OPENINGS = ["Sure.", "Right.", "Thanks."]
REJECTED = "A prompt that is too long."


def build_chat_request(system, *turns, **settings):
    messages = [{"role": "user", "content": turn} if isinstance(turn, str) else turn for turn in turns]
    return {"model": MODEL, "messages": [{"role": "system", "content": system}, *messages], **settings}


def build_chat_requests(number):
    """By kind. Each has a prompt of its own."""
    function = {"name": "track", "arguments": json.dumps({"id": str(number)})}
    calls = [{"id": "c1", "type": "function", "function": function}]
    call = {"role": "assistant", "content": "", "tool_calls": calls}
    result = {"role": "tool", "tool_call_id": "c1", "content": "In Lyon."}
    greeting = {"role": "assistant", "content": "Hello."}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    picture = {"role": "user", "content": [{"type": "text", "text": f"Is this parcel {number}?"}, image]}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return {
        "plain": build_chat_request("Be brief.", f"Où est le colis {number} ?"),
        "turns": build_chat_request("Be brief.", "Hi.", greeting, f"And parcel {number}?"),
        "streamed": build_chat_request("Be brief.", f"When does parcel {number} come?", **streamed),
        "tool call": build_chat_request("Use tools.", f"Track parcel {number}.", tools=TOOLS),
        "streamed tool call": build_chat_request(
            "Use tools.", f"Track box {number}.", tools=TOOLS, **streamed
        ),
        "tool result": build_chat_request("Use tools.", f"Track crate {number}.", call, result, tools=TOOLS),
        "tool unused": build_chat_request("Use tools.", f"Thanks for parcel {number}.", tools=TOOLS),
        "forced tool": build_chat_request(
            "File it.", f"File parcel {number}.", tools=TOOLS, tool_choice="required"
        ),
        "json schema": build_chat_request("Extract.", f"Read label {number}.", response_format=FORMAT),
        "image": build_chat_request("Look.", picture),
    }


def build_responses_requests(number):
    def build_request(prompt, **settings):
        messages = [{"role": "user", "content": prompt}]
        return {"model": MODEL, "instructions": "Be kind.", "input": messages, **settings}

    return {
        "responses": build_request(f"Is letter {number} late?"),
        "responses tool": build_request(f"Track letter {number}.", tools=[{"type": "function", **TRACK}]),
        "server history": build_request(f"And the other {number}?", previous_response_id="resp_1"),
    }


def build_model_reply(request, opening="Sure.", day="Friday"):
    turns = request.get("messages") or request["input"]
    asked = json.dumps([turn for turn in turns if turn.get("role") == "user"][-1]["content"])
    if REJECTED in asked:
        return Reply("Too long.", status=400)
    # As at a real provider, these count as part of the prompt.
    extras = [key for key in ("tools", "response_format", "previous_response_id") if request.get(key)]
    facts = {"model": SERVED, "prompt_tokens": 10 + 40 * len(extras), "completion_tokens": 7}
    wants_tool = "Track" in asked and turns[-1].get("role") == "user"
    if request.get("tools") and (wants_tool or request.get("tool_choice") == "required"):
        return Reply(None, [("track", {"id": day})], **facts)
    if request.get("response_format"):
        return Reply(json.dumps({"id": day}), **facts)
    return Reply(f"{opening} It arrives on {day}.{' I can look it up again.' * len(extras)}", **facts)


def build_responder(provider, seed, day="Friday"):
    """Its noise depends on the prompt and how often it was asked, and not on the order of the calls."""
    asked = Counter()

    def build_reply(prompt):
        asked[repr(prompt)] += 1
        rng = random.Random(f"{seed} {prompt} {asked[repr(prompt)]}")
        return build_model_reply(provider.requests[-1], rng.choice(OPENINGS), day)

    return build_reply


def extract_content(text, calls):
    """An answer without its random opening."""
    return " ".join(word for word in (text or "").split(" ") if word not in OPENINGS), *calls
