from llm_gateway.service.stalls import *  # noqa: F403
