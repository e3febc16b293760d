"""The LoRA adapters that a gateway serves, by name."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import anyio
import structlog
from msgspec import Meta

from llm_gateway.fleet.fleet import Fleet
from llm_gateway.fleet.registry import RegisteredAdapter
from llm_gateway.model_config import ModelConfig
from llm_gateway.models import ServedModel, UnknownModel
from llm_gateway.service.engine_commands import broadcast
from llm_gateway.settings import ModelSettings
from llm_proto.commands import LoadLora
from llm_proto.errors import InvalidRequest, SetupError, Unavailable
from llm_proto.hub.adapter_files import AdapterFiles
from llm_proto.validation.fields import parse_fields

log = structlog.get_logger()

MAX_ADAPTERS = 4096
_Text = Annotated[str, Meta(min_length=1, max_length=1024)]


@dataclass(kw_only=True)
class AdapterName:
    """The name that requests give as their model to use a LoRA adapter."""

    lora_name: _Text


@dataclass(kw_only=True)
class AdapterSource(AdapterName):
    """A LoRA adapter to serve, and where its files are."""

    lora_path: _Text  # a folder that the workers have too, or a hub name
    base_model_name: str | None = None  # needed only if several models generate text
    load_inplace: bool = False  # it replaces one of that name


class LoRARegistry:
    """Loads, unloads and lists LoRA adapters.

    They are kept in the worker registry, so that a change holds at once for all the gateway's
    processes.
    """

    def __init__(self, models: Sequence[ServedModel], fleet: Fleet) -> None:
        self._models, self._fleet = models, fleet

    @property
    def by_name(self) -> dict[str, RegisteredAdapter]:
        return self._fleet.registry.read().adapters

    async def load(self, source: AdapterSource) -> None:
        """Serve an adapter, once every connected worker of its model has taken it."""
        registered = await anyio.to_thread.run_sync(
            _read, source, self._models, abandon_on_cancel=True
        )
        await self._load_on_workers(registered)
        with self._fleet.registry.edit() as state:
            _add(state.adapters, source, registered)
        log.info("adapter loaded", name=source.lora_name, digest=registered.digest)

    def unload(self, name: str) -> None:
        """Stop serving an adapter. Requests that have it go on to their end."""
        with self._fleet.registry.edit() as state:
            if state.adapters.pop(name, None) is None:
                raise UnknownModel(f"lora_name: no adapter is named {name[:200]!r}.")
        log.info("adapter unloaded", name=name)

    async def check_all(self) -> None:
        """Have the workers load the adapters of --lora-modules, so that a bad one fails the start.

        A worker that is lost meanwhile will check when it gets a request.
        """
        for name, registered in self.by_name.items():
            try:
                await self._load_on_workers(registered)
            except InvalidRequest as error:
                of = f", of {self._models[registered.model].names[0]}" * (len(self._models) > 1)
                raise SetupError(f"--lora-modules {name}{of}: {error}") from None
            except Unavailable:
                continue

    async def _load_on_workers(self, registered: RegisteredAdapter) -> None:
        command = LoadLora(registered.digest, registered.source, registered.revision)
        await broadcast(self._fleet, command, registered.model)


def read_modules(
    shared: ModelSettings, configs: Sequence[ModelConfig], models: Sequence[ServedModel]
) -> dict[str, RegisteredAdapter]:
    """Read the adapters of --lora-modules, by name: the shared flag's, and each model's own."""
    adapters: dict[str, RegisteredAdapter] = {}

    def read(settings: ModelSettings, base: str | None) -> None:
        try:
            for source in map(_source, settings.lora_modules):
                source = replace(source, base_model_name=source.base_model_name or base)
                _add(adapters, source, _read(source, models))
        except InvalidRequest as error:
            raise SetupError(f"--lora-modules: {error}") from None

    read(shared, None)
    for config in configs:
        if "lora_modules" in config.own:
            with config.named_in_errors():
                read(config.settings, config.names.exact[0])
    return adapters


def _source(module: str | dict[str, str | None]) -> AdapterSource:
    if isinstance(module, dict):
        fields = module
    elif module.startswith("{"):
        try:
            fields = json.loads(module)
        except ValueError as error:
            raise InvalidRequest(f"{module!r} is not valid JSON ({error}).") from None
    else:
        fields = dict(zip(("name", "path"), module.split("=", 1), strict=False))
    if not (fields.get("name") and fields.get("path")):
        raise InvalidRequest(f"{module!r} needs a name and a path, as in sql=./sql-adapter.")
    renamed = {"lora_name": fields["name"], "lora_path": fields["path"]}
    return parse_fields(AdapterSource, fields | renamed)


def _read(source: AdapterSource, models: Sequence[ServedModel]) -> RegisteredAdapter:
    if any(source.lora_name in model.names for model in models):
        raise InvalidRequest(f"lora_name: {source.lora_name!r} is a model's name.", "lora_name")
    base = source.base_model_name
    found = [i for i, model in enumerate(models) if base in (None, model.root, *model.names)]
    if len(found) > 1:
        named = [index for index in found if base in models[index].names]
        found = named or [index for index in found if "generate" in models[index].tasks]
    if len(found) != 1:
        known = " or ".join(repr(model.names[0]) for model in models)
        raise InvalidRequest(f"base_model_name: it must be {known}.", "base_model_name")
    adapter = AdapterFiles(source.lora_path).adapter
    return RegisteredAdapter(found[0], adapter.digest, adapter.source, adapter.revision)


def _add(
    adapters: dict[str, RegisteredAdapter], source: AdapterSource, registered: RegisteredAdapter
) -> None:
    if source.lora_name in adapters and not source.load_inplace:
        raise InvalidRequest(
            f"lora_name: {source.lora_name!r} is taken. Set load_inplace to replace it.",
            "lora_name",
        )
    if source.lora_name not in adapters and len(adapters) >= MAX_ADAPTERS:
        raise InvalidRequest(f"There are {MAX_ADAPTERS:,} adapters, the limit. Unload one.")
    adapters[source.lora_name] = registered
