from llm_gateway.service.request_context import *  # noqa: F403
