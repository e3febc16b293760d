from llm_gateway.transport.access import *  # noqa: F403
