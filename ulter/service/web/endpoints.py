"""The HTTP endpoints. A request reads `reranker` once, so its answer is wholly one version's."""

import asyncio
import base64
import hmac
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from ulter.errors import DataError, PassingError, SettingsError
from ulter.live.status import ServiceStatus
from ulter.service.auto_in_worker import AutoInWorker
from ulter.service.catalogue.in_workspace import WorkspaceCatalogue
from ulter.service.page import placings
from ulter.service.recorder import RecordQueue
from ulter.service.reranker import Reranker
from ulter.service.served_model import UNSCORABLE
from ulter.service.web import invocations
from ulter.service.web.decoding import RerankDecoder, read_feedback, read_items
from ulter.service.web.health import CATALOGUE, RECORD, STREAM, recording_state, service_status
from ulter.service.web.metrics import Metrics
from ulter.service.web.schema import MOST_BYTES, MOST_EVENT_BYTES, openapi, openapi_page
from ulter.service.web.status_page import status_page
from ulter.service.web.stream_link import StreamLink
from ulter.sources.schema import DEFAULT_CONVERSION_ACTIONS

Endpoint = Callable[[Request], Awaitable[Response]]
# A browser sends a password again by itself, even for another site's request. So it opens only what changes nothing.
BROWSER_PATHS = ("/", "/status")
ASK_FOR_PASSWORD = 'Basic realm="ulter", charset="UTF-8"'
NOT_READY = "The service is not ready: it has no model, and the registry has not been reached."


class Refused(Exception):
    """A request that gets this status, and not 400."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class PartlyRefused(DataError):
    """A list of which only these events were wrong. The message names the first, and `details` names them all."""

    def __init__(self, causes: dict[int, str], taken: int) -> None:
        first = min(causes)
        super().__init__(
            f"[{first}]: {causes[first]} All of the list was taken, apart from those under `refused`."
        )
        refused = [{"index": index, "error": _encodable(cause)} for index, cause in causes.items()]
        self.details = {"taken": taken, "refused": refused}


def _encodable(message: str) -> str:
    """It may quote half a character."""
    return message.encode(errors="backslashreplace").decode()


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


def _token_of(request: Request, *, may_be_a_password: bool) -> bytes:
    """From `Bearer TOKEN`, or from Basic authentication with any name. Empty if there is none."""
    header = request.headers.get("authorization", "").encode("latin-1")
    scheme, _, credentials = header.partition(b" ")
    if scheme == b"Bearer":
        return credentials
    if scheme == b"Basic" and may_be_a_password:
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return b""


class Service:
    """One worker's endpoints. With a `token`, callers must send it."""

    def __init__(
        self, token: str, conversion_actions: Sequence[str] = DEFAULT_CONVERSION_ACTIONS
    ) -> None:
        self.conversion_actions = conversion_actions
        self.reranker = Reranker()
        self.generation = -1
        self._is_deployment_known = True
        self.metrics = Metrics()
        self.recorder: RecordQueue | None = None
        self.stream_link: StreamLink | None = None
        self.auto: AutoInWorker | None = None
        self.catalogue: WorkspaceCatalogue | None = None
        self._decoder = RerankDecoder()
        self._token = token.encode()

    def swap(self, reranker: Reranker, generation: int, *, is_known: bool = True) -> None:
        """Serve with this reranker from the next request on. The other two are its Deployment's."""
        self.reranker = reranker
        self.generation = generation
        self._is_deployment_known = is_known
        self.update_gauges()

    def update_gauges(self) -> None:
        """Call it often: the plan may change the version, and the other workers learn of a failure from this."""
        self.metrics.version.set(self.reranker.version or 0)
        for part in self._failing_here():
            self.metrics.note_failing(part)

    def _failing_here(self) -> set[str]:
        writer = self.auto.writer if self.auto else None
        parts = {RECORD: self.recorder, STREAM: writer, CATALOGUE: self.catalogue}
        return {name for name, part in parts.items() if part and part.failure}

    def _failing(self) -> set[str]:
        return self._failing_here() | self.metrics.failing()

    def _status(self) -> ServiceStatus:
        is_recording = self.recorder is not None
        status = service_status(self.reranker.status(), self._failing(), is_recording=is_recording)
        if self.stream_link:
            status["alerts"] += self.stream_link.alerts
        if not self._knows_what_to_serve():
            status["alerts"].append(NOT_READY)
        return status

    def _knows_what_to_serve(self) -> bool:
        """The first stage's order will do only if the registry, and the controller if there is one, have said so."""
        has_plan = self.auto is None or self.auto.has_plan
        return self.reranker.model is not None or (self._is_deployment_known and has_plan)

    def routes(self) -> list[Route]:
        posts = {
            "/rerank": self.rerank,
            "/feedback": self.feedback,
            "/items": self.items,
            "/invocations": self.invocations,
        }
        return [
            *(
                Route(path, self._guarded(path, endpoint), methods=["POST"])
                for path, endpoint in posts.items()
            ),
            Route("/metrics", self._guarded("/metrics", self.prometheus)),
            Route("/status", self._guarded("/status", self.status)),
            Route("/", self._guarded("/", self.page)),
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
                self._admit(request, path)
                response = await endpoint(request)
            except (Refused, DataError, ClientDisconnect) as error:
                status = error.status if isinstance(error, Refused) else HTTPStatus.BAD_REQUEST
                self.metrics.requests.labels(path, str(status.value)).inc()
                message = _encodable(str(error))
                refusal: dict[str, object] = {"error": message}
                if isinstance(error, PartlyRefused):
                    refusal |= error.details
                if path == "/invocations":
                    refusal |= {"error_code": status.name, "message": message}  # as MLflow has it
                response = answer(refusal, status)
                if status == HTTPStatus.UNAUTHORIZED and path in BROWSER_PATHS:
                    response.headers["WWW-Authenticate"] = ASK_FOR_PASSWORD
                return response
            except Exception:
                self.metrics.requests.labels(path, "500").inc()
                raise
            succeeded.inc()
            seconds.observe(time.perf_counter() - began)
            return response

        return guarded

    def _admit(self, request: Request, path: str) -> None:
        if self._token:
            given = _token_of(request, may_be_a_password=path in BROWSER_PATHS)
            if not hmac.compare_digest(given, self._token):
                raise Refused(
                    HTTPStatus.UNAUTHORIZED, "Authorization must be Bearer and the service's token."
                )
        elif "origin" in request.headers:
            # Otherwise any page that is open on this machine could write to the record.
            raise Refused(
                HTTPStatus.FORBIDDEN, "Origin: a web page may not call a service that has no token."
            )

    async def rerank(self, request: Request) -> Response:
        results, search, view = self._decoder.read(await body_of(request, "/rerank"))
        if self.catalogue:
            results = self.catalogue.current.filled(results, search, view)
        page = self.reranker.serve(results, search, view)
        if self.recorder:
            self.recorder.add_page(page)
        return answer({"version": page.version, "results": placings(page)})

    async def feedback(self, request: Request) -> Response:
        body = await body_of(request, "/feedback")
        if len(body) > MOST_EVENT_BYTES and not body.lstrip().startswith(b"["):
            raise Refused(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The body is larger than the limit of {MOST_EVENT_BYTES:,} bytes for one event.",
            )
        auto = self.reranker.auto
        events, refused = read_feedback(body, self.conversion_actions)
        for feedback in events:
            if self.recorder:
                self.recorder.add_event(feedback)
            if auto:
                auto.note_feedback(feedback, self.conversion_actions)
        if refused:
            raise PartlyRefused(refused, taken=len(events))
        return answer({"recorded": self.recorder is not None})

    async def items(self, request: Request) -> Response:
        rows = read_items(await body_of(request, "/items"))
        change = self.catalogue.change if self.catalogue else self.reranker.update_items
        try:
            await asyncio.to_thread(change, rows)  # pages must not wait for the disk
        except OSError as error:
            message = f"The changes cannot be stored, so none was taken: {error}."
            raise Refused(HTTPStatus.SERVICE_UNAVAILABLE, message) from error
        except (PassingError, SettingsError) as error:
            message = f"Send these changes again, as they may not have been stored. {error}"
            raise Refused(HTTPStatus.SERVICE_UNAVAILABLE, message) from error
        return answer({"items": len(rows)})

    async def status(self, _: Request) -> Response:
        return answer(self._status())

    async def page(self, _: Request) -> Response:
        return HTMLResponse(status_page(self._status()))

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
        return Response(self.metrics.text(self._status()), media_type=CONTENT_TYPE_LATEST)

    async def health(self, _: Request) -> Response:
        recording = recording_state(self._failing(), is_recording=self.recorder is not None)
        return answer({"status": "ok", "version": self.reranker.version, "recording": recording})

    async def ready(self, request: Request) -> Response:
        """The supervisor adds a `generation` and a `version`, to learn when they have been taken up."""
        actual = {"generation": str(self.generation), "version": str(self.reranker.version)}
        asked = request.query_params
        is_as_asked = all(asked.get(name, value) == value for name, value in actual.items())
        is_ready = is_as_asked and self._knows_what_to_serve()
        status = HTTPStatus.OK if is_ready else HTTPStatus.SERVICE_UNAVAILABLE
        return answer({"ready": is_ready, "version": self.reranker.version}, status)
