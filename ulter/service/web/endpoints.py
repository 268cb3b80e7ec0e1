"""The HTTP endpoints. A request reads `reranker` once, so its answer is wholly one version's."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from ulter.errors import DataError
from ulter.service.page import placings
from ulter.service.recorder import Recorder
from ulter.service.request import feedback_of
from ulter.service.reranker import Reranker
from ulter.service.served_model import UNSCORABLE
from ulter.service.web import invocations
from ulter.service.web.decoding import RerankDecoder, parsed
from ulter.service.web.metrics import Metrics
from ulter.service.web.schema import MOST_BYTES, FeedbackRequest, openapi, openapi_page

Endpoint = Callable[[Request], Awaitable[Response]]


class Refused(Exception):
    """A request that gets this status, and not 400."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def answer(content: Any, status: int = HTTPStatus.OK) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def body_of(request: Request, path: str) -> bytes:
    """The whole body, unless it passes this path's limit. A caller need not declare its length."""
    most = MOST_BYTES[path]
    parts = []
    size = 0
    if int(request.headers.get("content-length", 0)) <= most:
        async for part in request.stream():
            parts.append(part)
            size += len(part)
            if size > most:
                break
        else:
            return b"".join(parts)
    raise Refused(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The body is larger than the limit of {most:,} bytes."
    )


class Service:
    """One worker's endpoints. With a `token`, callers must send it."""

    def __init__(self, token: str) -> None:
        self.reranker = Reranker()
        self.generation = -1
        self.metrics = Metrics()
        self.recorder: Recorder | None = None
        self._decoder = RerankDecoder()
        self._authorization = f"Bearer {token}".encode() if token else None

    def swap(self, reranker: Reranker, generation: int) -> None:
        """Serve with this reranker from the next request on."""
        self.reranker = reranker
        self.generation = generation
        self.metrics.version.set(reranker.version or 0)

    def routes(self) -> list[Route]:
        posts = {
            "/rerank": self.rerank,
            "/feedback": self.feedback,
            "/invocations": self.invocations,
        }
        return [
            *(
                Route(path, self._guarded(path, endpoint), methods=["POST"])
                for path, endpoint in posts.items()
            ),
            Route("/metrics", self._guarded("/metrics", self.prometheus)),
            *(Route(path, self.health) for path in ("/health", "/ping")),
            Route("/ready", self.ready),
            Route("/openapi.json", lambda _: answer(openapi(self.reranker.model))),
            Route("/docs", lambda _: HTMLResponse(openapi_page(self.reranker.model))),
        ]

    def _guarded(self, path: str, endpoint: Endpoint) -> Endpoint:
        """The endpoint behind the token, with its metrics, and with its errors as answers."""
        seconds = self.metrics.seconds.labels(path)
        succeeded = self.metrics.requests.labels(path, "200")

        async def guarded(request: Request) -> Response:
            began = time.perf_counter()
            try:
                self._admit(request)
                response = await endpoint(request)
            except (Refused, DataError, ClientDisconnect) as error:
                status = error.status if isinstance(error, Refused) else HTTPStatus.BAD_REQUEST
                self.metrics.requests.labels(path, str(status.value)).inc()
                # It may quote half a character.
                message = str(error).encode(errors="backslashreplace").decode()
                refusal = {"error": message}
                if path == "/invocations":
                    refusal |= {"error_code": status.name, "message": message}  # as MLflow has it
                return answer(refusal, status)
            except Exception:
                self.metrics.requests.labels(path, "500").inc()
                raise
            succeeded.inc()
            seconds.observe(time.perf_counter() - began)
            return response

        return guarded

    def _admit(self, request: Request) -> None:
        if self._authorization:
            given = request.headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, self._authorization):
                raise Refused(
                    HTTPStatus.UNAUTHORIZED, "Authorization must be Bearer and the service's token."
                )
        elif "origin" in request.headers:
            # Otherwise any page that is open on this machine could write to the record.
            raise Refused(
                HTTPStatus.FORBIDDEN, "Origin: a web page may not call a service that has no token."
            )

    async def rerank(self, request: Request) -> Response:
        results, search = self._decoder.read(await body_of(request, "/rerank"))
        page = self.reranker.serve(results, search)
        if self.recorder:
            self.recorder.add_page(page)
        return answer({"version": page.version, "results": placings(page)})

    async def feedback(self, request: Request) -> Response:
        given = parsed(await body_of(request, "/feedback"), FeedbackRequest)
        feedback = feedback_of(given.impression_id, given.type, given.doc_id, given.value)
        if self.recorder:
            self.recorder.add_event(feedback)
        return answer({"recorded": self.recorder is not None})

    async def invocations(self, request: Request) -> Response:
        model = self.reranker.model
        content_type = request.headers.get("content-type", "")
        kind = content_type.partition(";")[0].strip().lower()
        if model is None:
            raise Refused(HTTPStatus.SERVICE_UNAVAILABLE, "There is no champion yet.")
        if kind not in invocations.CONTENT_TYPES:
            allowed = ", ".join(invocations.CONTENT_TYPES)
            raise Refused(
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE, f"Content-Type must be one of {allowed}."
            )
        body = await body_of(request, "/invocations")

        def score() -> list[float]:
            frame = invocations.frame_of(body, kind, model.categorical or ())
            try:
                return list(model.predict(frame).tolist())
            except UNSCORABLE as error:
                raise DataError(str(error)) from error

        # It may be large, and pages must not wait.
        return answer({"predictions": await asyncio.to_thread(score)})

    async def prometheus(self, _: Request) -> Response:
        return Response(self.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def health(self, _: Request) -> Response:
        recording = "off"
        if self.recorder:
            recording = "failing" if self.recorder.failure else "on"
        return answer({"status": "ok", "version": self.reranker.version, "recording": recording})

    async def ready(self, request: Request) -> Response:
        """The supervisor adds a `generation`, to learn when a new deployment has been taken up."""
        generation = str(self.generation)
        is_ready = request.query_params.get("generation", generation) == generation
        status = HTTPStatus.OK if is_ready else HTTPStatus.SERVICE_UNAVAILABLE
        return answer({"ready": is_ready, "version": self.reranker.version}, status)
