"""The bodies that the service takes and gives, and its OpenAPI description."""

from importlib import resources
from typing import Any

import jinja2
from pydantic import BaseModel, ConfigDict, Field, SkipValidation

import ulter
from ulter.ranking.model.scorer import Scorer
from ulter.scoring import FIRST_STAGE
from ulter.service.request import STEPS
from ulter.service.results import MOST_RESULTS
from ulter.sources.schema import normalise

MOST_BYTES = {
    "/rerank": 8 * 2**20,
    "/feedback": 8 * 2**20,
    "/items": 8 * 2**20,
    "/invocations": 64 * 2**20,
}
MOST_EVENT_BYTES = 2**16  # of a /feedback body that is not a list
Id = SkipValidation[str | int]  # `checked_id` looks at it, as it does for Python's callers
MaybeId = SkipValidation[str | int | None]
Timestamp = SkipValidation[str | float | None]
TIMESTAMP_MEANING = (
    "When it happened, as an ISO time or an epoch; by default, now. It may be in the past."
)


class Body(BaseModel):
    """A JSON body, in which an unknown field is an error."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class RerankRequest(Body):
    """One search, and the first stage's results for it."""

    impression_id: Id = Field(
        description="New for each page, and the same for a retry.", examples=["r1"]
    )
    query_id: MaybeId = Field(
        None, description="The same for repeats of a query.", examples=["lamp"]
    )
    user_id: MaybeId = Field(None, description="Who will see the page.")
    session_id: MaybeId = Field(None, description="The visit that the page belongs to.")
    device: SkipValidation[str | None] = Field(None, description="The layout, such as phone.")
    timestamp: Timestamp = Field(
        None, description=TIMESTAMP_MEANING, examples=["2026-03-01T10:00:00Z"]
    )
    offset: SkipValidation[int | None] = Field(
        None, description="How many results earlier pages showed. Send the same impression_id."
    )
    limit: SkipValidation[int | None] = Field(
        None, description="How many results the page shows. Only those are returned.", examples=[24]
    )
    context: SkipValidation[dict[str, Any] | None] = Field(
        None, description="Fields of the whole page.", examples=[{"market": "de"}]
    )
    results: list[SkipValidation[dict[str, Any]]] = Field(
        max_length=MOST_RESULTS,
        description=f"Up to {MOST_RESULTS:,}, in the first stage's order. Each has a doc_id and the features that "
        "the catalogue lacks, with null for a missing value. One with pinned: true keeps its slot.",
    )


class Placing(Body):
    """One result on the page."""

    doc_id: str | int
    position: int
    score: float | None


class RerankAnswer(Body):
    """The page to show."""

    version: int | None = Field(
        description="The champion's; null if there is none, or in the control group."
    )
    results: list[Placing] = Field(
        description="The page: doc_id, position from 1, and score, or null if not reranked."
    )


class FeedbackRequest(Body):
    """What a person did with one result, or what a page really showed."""

    impression_id: MaybeId = Field(
        None,
        description="As sent to /rerank. A conversion or a step without one goes to its user's latest click.",
        examples=["r1"],
    )
    type: SkipValidation[str] = Field(
        description=f"click, conversion, refund, or shown if your own rules changed the page. Or a step: "
        f"{', '.join(STEPS)}, or any that conversion_actions names.",
        examples=["click"],
    )
    doc_id: MaybeId = Field(
        None,
        description="The result. A refund without one takes back its whole order.",
        examples=["a"],
    )
    doc_ids: SkipValidation[list[str | int] | None] = Field(
        None, description="For shown: the results, from the top.", examples=[["b", "a"]]
    )
    value: float | None = Field(
        None, description="A conversion's worth, or how much of it has been refunded so far."
    )
    timestamp: Timestamp = Field(None, description=TIMESTAMP_MEANING)
    user_id: MaybeId = Field(None, description="Who did it.")
    session_id: MaybeId = Field(None, description="The visit that it belongs to.")
    order_id: MaybeId = Field(None, description="The order. A refund needs it.")


class FeedbackAnswer(Body):
    """Whether the feedback was kept."""

    recorded: bool = Field(description="False if the service was started without --record.")


class Item(Body):
    """A change to one item of the catalogue: any other field is a feature, and null makes it missing."""

    doc_id: Id = Field(examples=["a"])

    model_config = ConfigDict(extra="allow")


class ItemsAnswer(Body):
    """The changes are stored, and reach every worker within a second."""

    items: int = Field(description="How many were taken.")


class Refusal(Body):
    """Why a request was refused."""

    error: str = Field(description="What is wrong, by the field's name.")
    taken: int | None = Field(
        None, description="Of a list of feedback, how many events were taken."
    )
    refused: list[dict[str, int | str]] | None = Field(
        None, description="Of a list of feedback, the index and the error of each that was not."
    )


def _json(model: type[Body], description: str) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def example_request(model: Scorer | None) -> dict[str, object]:
    """A whole /rerank request that this model can score. Its values are made up, as the page needs no token."""
    categories = (model.categorical if model else None) or []
    read = (model.features if model else None) or []
    sent_elsewhere = (FIRST_STAGE, "doc_id", *RerankRequest.model_fields)
    features = [name for name in read if normalise(name) not in sent_elsewhere]
    results = [
        {"doc_id": doc_id}
        | {name: "example" if name in categories else number for name in features}
        for doc_id, number in (("a", 1.0), ("b", 0.0))
    ]
    return {"impression_id": "r1", "query_id": "lamp", "results": results}


def openapi(champion: Scorer | None = None) -> dict[str, Any]:
    """The service's description, with an example that suits the champion."""

    def post(path: str, summary: str, request: type[Body], answer: type[Body]) -> dict[str, Any]:
        body = _json(request, f"Up to {MOST_BYTES[path]:,} bytes.") | {"required": True}
        responses = {"200": _json(answer, "Done."), "4XX": _json(Refusal, "Refused.")}
        return {path: {"post": {"summary": summary, "requestBody": body, "responses": responses}}}

    def plain(method: str, summary: str) -> dict[str, Any]:
        return {method: {"summary": summary, "responses": {"200": {"description": "Done."}}}}

    paths = post("/rerank", "Order a page", RerankRequest, RerankAnswer)
    paths["/rerank"]["post"]["requestBody"]["content"]["application/json"]["example"] = (
        example_request(champion)
    )
    summary = (
        "Report one event or a list of them, however late. Only those that are wrong are refused"
    )
    paths |= post("/feedback", summary, FeedbackRequest, FeedbackAnswer)
    summary = "Change one item of the catalogue, or a list of them. If any is wrong, none is taken"
    paths |= post("/items", summary, Item, ItemsAnswer)
    for path in ("/feedback", "/items"):
        content = paths[path]["post"]["requestBody"]["content"]["application/json"]
        one = content["schema"]
        content["schema"] = {"oneOf": [one, {"type": "array", "items": one}]}
    paths |= {
        "/status": plain("get", "What is serving, its lift over the control group, and any alerts"),
        "/": plain("get", "The same as a page. In a browser, give the token as the password"),
        "/invocations": plain(
            "post", "Score rows, as MLflow's scoring server does. Nothing is recorded"
        ),
        "/health": plain("get", "Whether the process is alive, and whether it is recording"),
        "/ready": plain("get", "Whether it can take traffic, and with which version"),
        "/metrics": plain("get", "Prometheus metrics"),
    }
    schemas: dict[str, Any] = {}
    for model in Body.__subclasses__():
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas |= schema.pop("$defs", {}) | {model.__name__: schema}
    return {
        "openapi": "3.1.0",
        "info": {"title": "ulter", "version": ulter.__version__},
        "paths": paths,
        "security": [{}, {"token": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def openapi_page(champion: Scorer | None = None) -> str:
    """Made here, since the usual viewers fetch their scripts from the internet."""
    template = (resources.files("ulter.service.web") / "openapi.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True).from_string(template).render(api=openapi(champion))
