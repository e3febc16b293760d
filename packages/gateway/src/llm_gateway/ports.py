from llm_gateway.transport.ports import *  # noqa: F403
