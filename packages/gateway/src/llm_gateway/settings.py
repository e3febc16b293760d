"""The gateway's own settings."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from llm_proto.settings import Settings


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(Settings):
    host: Annotated[str, "The address to listen on."] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), "The HTTP port; 0 takes a free one."] = 8000
    worker: Annotated[
        tuple[str, ...], "The HOST:PORT of each running worker to use, in place of a local one."
    ] = ()
    served_model_name: Annotated[
        tuple[str, ...], "The names that requests may give as their model. Default: MODEL."
    ] = ()
    chat_template: Annotated[str | None, "A Jinja file to use in place of the model's."] = None
