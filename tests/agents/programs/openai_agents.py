"""One conversation through the OpenAI Agents SDK.

Its arguments are where the history is kept, and the user's turns.
"""

import asyncio
import sys
from pathlib import Path

from agents import Agent, OpenAIConversationsSession, Runner, SQLiteSession, function_tool


@function_tool
def read_file(path: str) -> str:
    """Gives the text of a file."""
    return Path(path).read_text()


async def converse(agent, history, questions):
    options = {
        "client": lambda: {"session": SQLiteSession("notes")},
        "conversation": lambda: {"session": OpenAIConversationsSession()},
        "previous_response": lambda: {"auto_previous_response_id": True},
    }[history]()
    for question in questions:
        result = Runner.run_streamed(agent, question, **options)
        async for _ in result.stream_events():
            pass
        print(result.final_output)
        if history == "previous_response":
            options["previous_response_id"] = result.last_response_id


instructions = Path(__file__).with_name("instructions.txt").read_text()
agent = Agent(name="Notes", instructions=instructions, tools=[read_file])
asyncio.run(converse(agent, sys.argv[1], sys.argv[2:]))
