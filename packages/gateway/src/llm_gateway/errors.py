from llm_gateway.transport.errors import *  # noqa: F403
