"""The bodies that the service takes and gives, and its OpenAPI description."""

from importlib import resources
from typing import Annotated, Any, Literal, Self

import jinja2
from pydantic import BaseModel, ConfigDict, Field, SkipValidation, model_validator

import ulter
from ulter.ranking.model.scorer import Scorer
from ulter.scoring import FIRST_STAGE
from ulter.service.results import MOST_RESULTS
from ulter.sources.schema import normalise

MOST_BYTES = {"/rerank": 8 * 2**20, "/feedback": 2**16, "/invocations": 64 * 2**20}
Id = SkipValidation[str | int]  # `checked_id` looks at it, as it does for Python's callers
MaybeId = SkipValidation[str | int | None]
LARGEST_VALUE = 1e30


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
    results: list[SkipValidation[dict[str, Any]]] = Field(
        max_length=MOST_RESULTS,
        description=f"Up to {MOST_RESULTS:,}, in the first stage's order. Each has a doc_id and its features, with "
        "null for a missing value. One with pinned: true keeps its slot.",
    )


class Placing(Body):
    """One result on the page."""

    doc_id: str | int
    position: int
    score: float | None


class RerankAnswer(Body):
    """The page to show."""

    version: int | None = Field(description="The champion's; null if there is none.")
    results: list[Placing] = Field(
        description="The page: doc_id, position from 1, and score, or null if not reranked."
    )


class FeedbackRequest(Body):
    """What a person did with one result."""

    impression_id: Id = Field(description="As sent to /rerank.", examples=["r1"])
    doc_id: Id = Field(description="The result.", examples=["a"])
    type: Literal["click", "conversion"] = Field(
        description="click or conversion.", examples=["click"]
    )
    value: Annotated[float, Field(ge=0, le=LARGEST_VALUE)] | None = Field(
        None, description="A conversion's worth."
    )

    @model_validator(mode="after")
    def _only_conversions_have_values(self) -> Self:
        if self.value is not None and self.type != "conversion":
            raise ValueError("value goes only with a conversion")
        return self


class FeedbackAnswer(Body):
    """Whether the feedback was kept."""

    recorded: bool = Field(description="False if the service was started without --record.")


class Refusal(Body):
    """Why a request was refused."""

    error: str = Field(description="What is wrong, by the field's name.")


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
    paths |= post(
        "/feedback", "Report a click or a conversion, however late", FeedbackRequest, FeedbackAnswer
    )
    paths |= {
        "/invocations": plain(
            "post", "Score rows, as MLflow's scoring server does. Nothing is recorded"
        ),
        "/health": plain("get", "Whether the process is alive, and whether it is recording"),
        "/ready": plain("get", "Whether it can take traffic, and with which version"),
        "/metrics": plain("get", "Prometheus metrics"),
    }
    schemas: dict[str, Any] = {}
    for model in (RerankRequest, RerankAnswer, FeedbackRequest, FeedbackAnswer, Refusal):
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
