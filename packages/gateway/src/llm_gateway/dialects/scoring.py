"""vLLM's POST /score and /rerank. The second is also Cohere's and Jina's."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from llm_gateway.dialects.base import Json, naming
from llm_gateway.dialects.json_text import JsonArray
from llm_gateway.dialects.pooling import (
    HEAD_RULES,
    MAX_INPUTS,
    PoolingOptions,
    PoolingRequest,
    check_count,
    vectors,
)
from llm_gateway.dialects.rules import FieldRules, refused
from llm_gateway.generation.generation import Generation
from llm_gateway.models import ServedModel
from llm_proto.errors import InvalidRequest
from llm_proto.validation.fields import parse_fields
from llm_text import Delta
from llm_text.pairs import Count
from llm_text.scoring import ScoreParams, Scoring, paired

MAX_PAIR_TOKENS = 2**22  # of all of a request's pairs

Text = str | dict[str, Any]  # or an object with `text`, or with `content` in parts of text
Texts = Text | list[Text]

_RULES = FieldRules(
    {
        **HEAD_RULES,
        "max_chunks_per_doc": refused(1, remedy="Split long documents before you send them."),
        "return_embeddings": refused(False, remedy="Use /v1/embeddings."),
        "top_k": refused(remedy="Use top_n."),
    }
)
_SIDES = ("queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2")


@dataclass(kw_only=True)
class PairOptions(ScoreParams, PoolingOptions):
    """The fields that both routes have."""


@dataclass(kw_only=True)
class ScoreOptions(PairOptions):
    """The fields of a score request. Each side of its pairs has several names."""

    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None

    def side(self, names: tuple[str, ...]) -> str:
        """The one of these fields that is given."""
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            field = given[-1] if given else names[0]
            raise InvalidRequest(f"{field}: give exactly one of {', '.join(names)}.", field)
        return given[0]


@dataclass(kw_only=True)
class RerankOptions(PairOptions):
    """The fields of a rerank request."""

    query: Text
    documents: Texts
    top_n: Count = 0  # 0 is all
    return_documents: bool = True
    # Cohere's: the keys of a document that are its text.
    rank_fields: Annotated[list[str], Meta(max_length=64)] | None = None


class PairRequest(PoolingRequest):
    """A request that scores pairs of texts."""

    task = "score"
    other_tasks = ("embed",)

    @classmethod
    def size_to_read(cls, body: Json, size: int) -> int:
        """Each pair repeats all that is no document: the query, and any instruction."""
        given = next((body[name] for name in _SIDES[1] if body.get(name)), None)
        documents = given[:MAX_INPUTS] if isinstance(given, list) else [given]
        texts = (one.get("text") if isinstance(one, dict) else one for one in documents)
        own = sum(len(text) for text in texts if isinstance(text, str))
        return own + max(size - own, 0) * len(documents)

    def _lower(self, options: PairOptions, model: ServedModel, sides: dict[str, list[str]]) -> None:
        (first, queries), (second, documents) = sides.items()
        self.names = {"prompt": second, "input": second, "messages": second}
        self.model_name = options.model or model.names[0]
        pairs, shared = paired(queries, documents, first), options.for_requests(model)
        with naming(self.names):
            limits = model.max_model_len, MAX_PAIR_TOKENS
            self._scoring = Scoring(model.text, pairs, options, *limits, **shared)
        self.choices = self._scoring.choices

    def scores(self, replies: list[Delta]) -> list[float]:
        """The scores, in the order of the documents."""
        return self._scoring.scores(vectors(replies))


class ScoreRequest(PairRequest):
    """A score request: one query for all of its documents, or one for each."""

    fields = (ScoreOptions,)
    operation = "score"
    summary = "Score each pair of a query and a document."

    def __init__(self, body: Json, model: ServedModel) -> None:
        _RULES.check(body)
        options = parse_fields(ScoreOptions, body)
        names = map(options.side, _SIDES)
        self._lower(options, model, {name: _texts(name, getattr(options, name)) for name in names})

    def whole(self, replies: list[Delta], generation: Generation) -> Json:
        data = [
            {"index": index, "object": "score", "score": score}
            for index, score in enumerate(self.scores(replies))
        ]
        return self.listed("score", generation, data=data)


class RerankRequest(PairRequest):
    """A rerank request."""

    fields = (RerankOptions,)
    operation = "rerank"
    summary = "Sort documents by their relevance to a query."

    def __init__(self, body: Json, model: ServedModel) -> None:
        _RULES.check(body)
        self._options = options = parse_fields(RerankOptions, body)
        keys = [*dict.fromkeys(options.rank_fields or ())]
        self._texts = _texts("documents", options.documents, keys)
        query = _text("query", "query", options.query, None)
        self._lower(options, model, {"query": [query], "documents": self._texts})

    def ranked(self, replies: list[Delta]) -> list[tuple[int, float]]:
        """The best documents' indices and scores, best first. A tie keeps the request's order."""
        ranked = sorted(enumerate(self.scores(replies)), key=lambda scored: -scored[1])
        return ranked[: self._options.top_n or None]

    def whole(self, replies: list[Delta], generation: Generation) -> Json:
        results = JsonArray.of(
            {"index": index, **self._document(index), "relevance_score": score}
            for index, score in self.ranked(replies)
        )
        return self.listed("rerank", generation, results=results)

    def _document(self, index: int) -> Json:
        if not self._options.return_documents:
            return {}
        given = _listed(self._options.documents)[index]
        return {
            "document": {"text": self._texts[index]} | (given if isinstance(given, dict) else {})
        }


def _listed(given: Texts) -> list[Text]:
    return given if isinstance(given, list) else [given]


def _texts(name: str, given: Texts, keys: list[str] | None = None) -> list[str]:
    check_count(name, listed := _listed(given))
    return [_text(name, f"{name}[{i}]", one, keys) for i, one in enumerate(listed)]


def _text(name: str, place: str, given: Text, keys: list[str] | None) -> str:
    if isinstance(given, str):
        return given
    if keys and keys != ["text"]:
        if lines := [f"{key}: {given[key]}" for key in keys if given.get(key) is not None]:
            return "\n".join(lines)
        raise InvalidRequest(f"{place}: it has none of the rank_fields.", name)
    content = given.get("content")
    parts = content if isinstance(content, list) and "text" not in given else [given]
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequest(
            f'{place}: expected a string, or an object with a string "text". Only text is scored.',
            name,
        )
    return "\n".join(map(str, texts))
