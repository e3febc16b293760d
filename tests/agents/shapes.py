"""Stand-ins for the real clients, which send requests of the same shapes with text of our own.

Each keeps its history, and sends back what the real one does of a reply.
"""

import json
import secrets

import anthropic

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#", "additionalProperties": False}
RULES = "Read a note before you say what is in it. " * 40
SURROUNDINGS = "The folder holds notes, and nothing else. " * 20
ANY_TEXT = {"type": "grammar", "syntax": "lark", "definition": "start: TEXT\nTEXT: /[\\s\\S]+/"}


def function(name, **more):
    about = {"description": "Opens a note.", "strict": False, "parameters": PATH}
    return {"type": "function", "name": name, **about, **more}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "", "tools": list(tools)}


def custom(name):
    return {"type": "custom", "name": name, "description": "Opens a note.", "format": ANY_TEXT}


class Shape:
    """`ask` and `give` (a result for the last call) return the text of the reply."""

    def __init__(self, gateway):
        self.openai, self.address, self.model = gateway.client(), gateway.address, gateway.model
        self.history, self.call = self.opening(), None

    def opening(self):
        return []


class Responses(Shape):
    def ask(self, text):
        return self._send({"role": "user", "content": [{"type": "input_text", "text": text}]})

    def give(self, result):
        output = {"type": f"{self.call['type']}_output", "call_id": self.call["call_id"]}
        return self._send(output | {"output": result})

    def remember(self, response, items):
        self.history += items

    def _send(self, item):
        self.history.append(item)
        *_, last = self.openai.responses.create(
            model=self.model, input=self.history, stream=True, extra_body=self.fields()
        )
        assert last.type == "response.completed"
        items = [item.to_dict() for item in last.response.output]
        self.call = next((item for item in items if "call_id" in item), None)
        self.remember(last.response, items)
        return last.response.output_text


class Codex(Responses):
    """Under a model name that it does not know, with an MCP server."""

    def opening(self):
        texts = [("developer", RULES), ("developer", "Change nothing."), ("user", SURROUNDINGS)]
        return [
            {
                "type": "message",
                "id": f"msg_{secrets.token_hex(8)}",
                "role": role,
                "content": [{"type": "input_text", "text": text}],
            }
            for role, text in texts
        ]

    def tools(self):
        search = {"type": "web_search", "external_web_access": False}
        return [function("list"), namespace("mcp__notes", function("read")), search]

    def fields(self):
        session = secrets.token_hex(8)
        return {
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "reasoning": {"summary": "auto"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": session,
            "client_metadata": {"session_id": session},
        } | ({"tools": self.tools()} if self.tools() else {})


class CodexWithPatches(Codex):
    """Under the name gpt-5.5."""

    def tools(self):
        query = {"type": "object", "properties": {"query": {"type": "string"}}}
        search = {"execution": "client", "description": "Finds tools.", "parameters": query}
        web = {"type": "web_search", "search_content_types": ["text", "image"]}
        return [function("list"), custom("read"), {"type": "tool_search", **search}, web]

    def fields(self):
        return super().fields() | {"reasoning": {"effort": "medium"}, "text": {"verbosity": "low"}}

    def give_tools(self, *tools):
        output = {"type": "tool_search_output", "execution": "client", "status": "completed"}
        return self._send(output | {"call_id": self.call["call_id"], "tools": tools})


class CodexByDefault(Codex):
    """Under its default model's name, with which its tools are an item of the input."""

    def opening(self):
        tools = [namespace("functions", custom("read")), namespace("clock", function("sleep"))]
        item = {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": tools}
        return [item, *super().opening()]

    def tools(self):
        return []

    def fields(self):
        reasoning = {"effort": "low", "context": "all_turns"}
        return super().fields() | {"parallel_tool_calls": False, "reasoning": reasoning}

    def give(self, result):
        return super().give([{"type": "input_text", "text": text} for text in ("Done.\n", result)])


class AiSdk(Responses):
    """It sends the id of a message in place of its text, and a call without its id."""

    def opening(self):
        return [{"role": "system", "content": RULES}]

    def fields(self):
        tool = {"type": "function", "name": "read", "parameters": PATH | DRAFT_7}
        return {"tools": [tool], "tool_choice": "auto"}

    def remember(self, response, items):
        self.history += [
            {key: item[key] for key in ("type", "call_id", "name", "arguments")}
            if item["type"] == "function_call"
            else {"type": "item_reference", "id": item["id"]}
            for item in items
        ]


class OpenAiAgents(Responses):
    """With `auto_previous_response_id`, so that it sends only what is new."""

    previous = None

    def fields(self):
        schema = PATH | {"title": "read_args", "additionalProperties": False}
        return {
            "instructions": RULES,
            "include": [],
            "reasoning": {"effort": "none"},
            "text": {"verbosity": "low"},
            "tools": [function("read", strict=True, parameters=schema)],
        } | ({"previous_response_id": self.previous} if self.previous else {})

    def remember(self, response, items):
        self.history, self.previous = [], response.id


class ClaudeCode(Shape):
    """Its first system block differs in each conversation, and a system message comes second."""

    def __init__(self, gateway):
        super().__init__(gateway)
        self.version = f"2.1.0.{secrets.token_hex(4)}"

    def ask(self, text):
        self.history.append({"role": "user", "content": [{"type": "text", "text": text}]})
        if len(self.history) == 1:
            effort = {"output_config": {"effort": "medium"}}
            self.history.append({"role": "system", "content": SURROUNDINGS, **effort})
        return self._send()

    def give(self, result):
        block = {"type": "tool_result", "tool_use_id": self.call["id"], "content": result}
        self.history.append({"role": "user", "content": [block]})
        return self._send()

    def _send(self):
        billing = f"x-anthropic-billing-header: cc_version={self.version}; cc_entrypoint=cli;"
        client = anthropic.Anthropic(base_url=f"http://{self.address}", auth_token="-")
        with client.beta.messages.stream(
            model=self.model,
            system=[
                {"type": "text", "text": billing},
                {"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}},
            ],
            messages=self.history,
            tools=[
                {"name": "read", "description": "Opens a note.", "input_schema": PATH},
                {"name": "archive", "input_schema": PATH, "defer_loading": True},
            ],
            metadata={"user_id": json.dumps({"session_id": self.version})},
            max_tokens=128_000,
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "medium"},
        ) as stream:
            blocks = [block.to_dict() for block in stream.get_final_message().content]
        self.history.append({"role": "assistant", "content": blocks})
        self.call = next((block for block in blocks if block["type"] == "tool_use"), None)
        return "".join(block.get("text", "") for block in blocks)


class OpenCode(Shape):
    def opening(self):
        return [{"role": "system", "content": RULES + SURROUNDINGS}]

    def ask(self, text):
        return self._send({"role": "user", "content": text})

    def give(self, result):
        return self._send({"role": "tool", "tool_call_id": self.call["id"], "content": result})

    def _send(self, message):
        self.history.append(message)
        with self.openai.chat.completions.stream(
            model=self.model,
            messages=self.history,
            max_tokens=32_000,
            tools=[{"type": "function", "function": {"name": "read", "parameters": PATH}}],
            tool_choice="auto",
            stream_options={"include_usage": True},
        ) as stream:
            reply = stream.get_final_completion().choices[0].message
        self.history.append({"role": "assistant", "content": reply.content or ""})
        for call in reply.tool_calls or ():
            named = {"name": call.function.name, "arguments": call.function.arguments}
            self.call = {"id": call.id, "type": "function", "function": named}
            self.history[-1].setdefault("tool_calls", []).append(self.call)
        return reply.content or ""
