"""Valid requests for each route, and ways to damage them."""

import json

from tests.families.checkpoints import data_url, picture

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RERANK, SCORE = "/v1/rerank", "/v1/score"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ASK = [{"role": "user", "content": "Hi"}]
_PAIR = {"model": "rank", "documents": ["Ho"]}

PLAIN = {
    CHAT: {"messages": ASK},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    f"{RESPONSES}/compact": {"input": "Hi", "seed": 0, "max_output_tokens": 4},
    f"{RESPONSES}/input_tokens": {"input": "Hi"},
    "/v1/conversations": {"items": ASK},
    MESSAGES: {"messages": ASK},
    EMBEDDINGS: {"model": "bert", "input": "Hi"},
    **dict.fromkeys(["/rerank", RERANK, "/v2/rerank"], _PAIR | {"query": "Hi"}),
    **dict.fromkeys(["/score", SCORE], _PAIR | {"queries": "Hi"}),
    "/classify": {"model": "rank", "input": "Hi"},
    "/v1/messages/count_tokens": {"messages": ASK},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1, 2]},
}

_SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
_FUNCTION = {"name": "f", "description": "It", "parameters": _SCHEMA, "strict": False}
_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
_TEXT = [{"type": "text", "text": "Hi"}]
_URL = data_url(picture(4, 4))
_HISTORY = {
    "messages": [
        {"role": "developer", "content": "Be brief.", "name": "me"},
        {"role": "user", "content": _TEXT},
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ],
    "tools": [{"type": "function", "function": _FUNCTION}],
    "chat_template_kwargs": {"mood": "calm"},
    "reasoning_effort": "low",
}
_BLOCKS = {
    "system": _TEXT,
    "messages": [
        *ASK,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": _TEXT}],
        },
    ],
    "tools": [{"name": "f", "input_schema": _SCHEMA}],
    "thinking": {"type": "enabled"},
}
_GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "a+"}
_CUSTOM = {"type": "custom", "name": "g", "format": _GRAMMAR, "defer_loading": True}
_GROUP = {"type": "namespace", "name": "n", "description": "Some", "tools": [_CUSTOM]}
_AGENT_TOOLS = [_GROUP, {"type": "tool_search", "execution": "client"}, {"type": "web_search"}]
_ALLOWED = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "n"}]}
_AGENT_ITEMS = [
    {"type": "additional_tools", "tools": [{"type": "function", "name": "f"}]},
    {"role": "user", "content": [{"type": "input_file", "file_data": "data:text/csv;base64,YQ=="}]},
    {"type": "compaction_trigger"},
    {"type": "compaction", "id": "m", "encrypted_content": "throughline.1.U28="},
    {"type": "tool_search_call", "call_id": "s", "arguments": {"query": "g"}},
    {"type": "tool_search_output", "call_id": "s", "tools": [_GROUP]},
    {"type": "custom_tool_call", "call_id": "c", "namespace": "n", "name": "g", "input": "a"},
    {"type": "custom_tool_call_output", "call_id": "c", "output": [{"type": "input_image"}]},
    {"type": "computer_call", "call_id": "d", "action": {"type": "wait"}},
    {"type": "computer_call_output", "call_id": "d", "output": {"type": "computer_screenshot"}},
    {
        "type": "configuration_update",
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "text"}},
        "tools": {"remove": [{"type": "function", "name": "f"}], "add": [{"definition": _CUSTOM}]},
    },
]
_AGENT = {"input": _AGENT_ITEMS, "tools": _AGENT_TOOLS}
_SAMPLING = {"seed": 1, "temperature": 0.5, "top_k": 5, "logit_bias": {"7": 1}, "stop": ["ab"]}
_SAMPLING |= {"bad_words": ["c"], "stop_token_ids": [9], "priority": 1, "cache_salt": "s"}
_TAG = {"structures": [{"begin": "<a", "schema": _SCHEMA, "end": ">"}], "triggers": ["<"]}

# Between them they use every structure that the OpenAPI document leaves open.
FULL = [
    (CHAT, _HISTORY | {"logprobs": True, "top_logprobs": 2, "n": 2, "prompt_logprobs": 1}),
    (CHAT, _HISTORY | {"tool_choice": {"type": "function", "function": {"name": "f"}}}),
    (
        CHAT,
        {
            "messages": [*ASK, {"role": "assistant", "content": "So"}],
            "continue_final_message": True,
            "echo": True,
            "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        },
    ),
    (COMPLETIONS, _SAMPLING | {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 1}),
    (COMPLETIONS, {"prompt": ["a", "b"], "truncate_prompt_tokens": 5, "guided_choice": ["x"]}),
    (COMPLETIONS, {"prompt": "a", "allowed_token_ids": [64, 65], "guided_regex": "a+"}),
    (COMPLETIONS, {"prompt": "a", "structured_outputs": {"structural_tag": _TAG}}),
    (
        RESPONSES,
        {
            "instructions": "Be brief.",
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
                {"type": "reasoning", "content": [{"text": "Hm."}]},
                {"role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "2"},
            ],
            "tools": [{"type": "function", **_FUNCTION}],
            "tool_choice": {"type": "function", "name": "f"},
            "text": {"format": {"type": "json_object"}},
            "reasoning": {"effort": "low"},
            "include": ["message.output_text.logprobs"],
            "metadata": {"a": "b"},
            "stream": True,
        },
    ),
    (RESPONSES, _AGENT | {"tool_choice": _ALLOWED, "truncate_prompt_tokens": 99}),
    (f"{RESPONSES}/input_tokens", _AGENT),
    ("/v1/conversations", {"items": _AGENT_ITEMS, "metadata": {"a": "b"}}),
    (MESSAGES, _BLOCKS | {"tool_choice": {"type": "any"}, "stop_sequences": ["ab"]}),
    (MESSAGES, {"messages": ASK, "output_config": {"format": {"schema": _SCHEMA}}, "stream": True}),
    (EMBEDDINGS, {"model": "bert", "input": ["a", [1]], "dimensions": 4, "priority": 1}),
    (EMBEDDINGS, {"model": "bert", "input": "a", "truncate_prompt_tokens": 5}),
    (RERANK, _PAIR | {"query": "a", "documents": [{"text": "b"}], "rank_fields": ["text"]}),
    (RERANK, _PAIR | {"query": {"content": _TEXT}, "top_n": 1, "max_tokens_per_doc": 1}),
    (SCORE, _PAIR | {"text_1": ["a"], "instruction": "b", "truncate_prompt_tokens": 5}),
    (SCORE, _PAIR | {"model": "bert", "queries": "a", "max_tokens_per_query": 1}),
    ("/classify", {"model": "rank", "input": ["a", [1], {"text": "b", "text_pair": "c"}]}),
    ("/v1/messages/count_tokens", _BLOCKS),
    ("/tokenize", _HISTORY | {"return_token_strs": True}),
    ("/detokenize", {"model": "text", "tokens": [1, 2]}),
]
_PARTS = {
    (CHAT, "messages"): {"type": "image_url", "image_url": {"url": _URL}},
    (RESPONSES, "input"): {"type": "input_image", "image_url": _URL},
    (MESSAGES, "messages"): {"type": "image", "source": {"type": "url", "url": _URL}},
}
WITH_IMAGES = [
    (route, {field: [{"role": "user", "content": [part]}]})
    for (route, field), part in _PARTS.items()
]

# As JSON, or what passes for it. None of the strings is an address or a path.
ODD = [
    *("null", "true", "0", "-1", "0.5", "-0.0", "1e-320", "1e308", "1e999", "NaN", "-Infinity"),
    *(str(number) for number in (2**31 - 1, 2**31, 2**63, -(2**63) - 1, 10**400)),
    "9" * 5000,
    *('""', '" "', r'"\u0000"', r'"\ud800"', r'"\"\\ud800\""', '"<eos>"', '"{{ x }}%s{0}"'),
    *(r'"\r\n\u2028😀"', r'"\ue000image\ue000"', r'"\ue000continue here\ue000"'),
    *("[]", "{}", "[null]", "[[]]", "[{}]", '[""]', '{"": null}', '{"type": []}'),
    *("[" * depth + "]" * depth for depth in (240, 930, 5000)),
    *('{"a":' * depth + "1" + "}" * depth for depth in (240, 930)),
    *(json.dumps("[" * depth + "]" * depth) for depth in (240, 930, 5000)),
]


def places(value, path=()):
    """The path to each value within it."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from places(item, (*path, key))


def damaged(body, path, text):
    """The body as JSON, with the text at that place."""
    inner = body = json.loads(json.dumps(body))
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = "HERE"
    return json.dumps(body).replace('"HERE"', text).encode()


def events(gateway, route, body):
    """Those of the request, streamed."""
    lines = gateway.send(route, body | {"stream": True}).getresponse().read().splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
