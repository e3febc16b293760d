"""An MCP server on standard input and output. Its one tool reads the file that it is given."""

import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("notes")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def read_note() -> str:
    """Gives the text of the note."""
    return Path(sys.argv[1]).read_text()


server.run()
