"""The HTTP interface, as a plain ASGI app: routes, the token, limits and status codes."""

import asyncio
import hmac
import ipaddress
import logging
import os
import re
import socket
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from dist_gnn.errors import Damaged, Outage, UserError, reworded
from dist_gnn.kernels.hardware import limit_threads
from dist_gnn.loader.remote.server import ShardLost
from dist_gnn.loader.sampler import TooManyEdges
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.prediction.serving.answer_log import AnswerLog, LogSettings
from dist_gnn.prediction.serving.live import Live, versions_of
from dist_gnn.prediction.serving.messages import REQUEST_SCHEMA, Answer, answer, explanation
from dist_gnn.prediction.serving.metrics import Metrics

log = logging.getLogger("dist_gnn")

TOKEN_VARIABLE = "DIST_GNN_TOKEN"
MAX_BODY = 16 << 20
MAX_QUEUE = 64
BODY_SECONDS = 30
_LONGEST_MESSAGE = 600
_STOP_SECONDS = 2
_THREADS = min(4, os.cpu_count() or 1)
_BEARER = HTTPBearer(auto_error=False)


def listening(host: str, port: int, token: str | None) -> socket.socket:
    """A bound socket. Any address but loopback needs a token."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not token and not ipaddress.ip_address(address[0]).is_loopback:
            raise UserError(
                f"Other machines can reach {host}, so the server needs a token. "
                f"Set {TOKEN_VARIABLE}, or give --token."
            )
        listener = socket.create_server((address[0], port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # or each answer waits 40 ms for an ACK
    return listener


async def _body(request: Request) -> bytes:
    """The request's body, read within the limits on its size and its time."""
    body = bytearray()
    declared = int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for received in request.stream():
                body += received
                if max(declared, len(body)) > MAX_BODY:
                    raise HTTPException(
                        413, f"The body is over {MAX_BODY >> 20} MiB. Send fewer nodes at a time."
                    )
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
    return bytes(body)


def _in_request_terms(message: str) -> str:
    """An error message for the command line, reworded for a request, which has fields and no flags."""
    message = re.sub(r"(?<!\S)--(nodes|edges|pairs|top|embeddings|at)\b", r'"\1"', message)
    message = re.sub(r"^the (node|edge|pair) table", r"\1s", message)
    return re.sub(r"(?<=\. )[^.']*(?<!\S)--[a-z][^.]*\.? ?", "", message).strip()


def _shard_missing() -> HTTPException:
    return HTTPException(503, "A shard of the graph is missing. Try again later.", {"Retry-After": "5"})


def _answered(predictor: Predictor, body: bytes, path: str, answer_log: AnswerLog | None) -> Response:
    """The response to a request's body. Each expected error becomes an `HTTPException`."""
    headers = {f"X-{name.replace('_', '-')}": str(value) for name, value in versions_of(predictor).items()}
    try:
        explains = path.endswith("/explain")
        reply = explanation(predictor, body) if explains else answer(predictor, body, answer_log)
        return Response(reply, headers=headers, media_type="application/json")
    except (Damaged, Outage) as error:
        log.error("%s", error)
        raise HTTPException(503, "The stored graph cannot be read. Try again later.") from None
    except ShardLost as error:
        log.error("%s", error)
        raise _shard_missing() from None
    except UserError as error:
        raise HTTPException(422, reworded(str(error)[:_LONGEST_MESSAGE], _in_request_terms)) from None
    except TooManyEdges as limit:
        log.warning("A request's neighbourhood was too large. Serve with --fanouts to limit its size.")
        raise HTTPException(
            413, f"The neighbourhood of these nodes has over {limit} edges. Send fewer nodes or edges."
        ) from None


def build_app(
    live: Live, token: str | None, follow: bool = False, log_to: LogSettings | None = None
) -> FastAPI:
    """The app that answers with `live`'s predictor. With `follow`, it takes up new graphs and models."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        has_ended = threading.Event()
        follower = threading.Thread(None, live.follow, "follow", (has_ended, not follow), daemon=True)
        if follow or live.role:
            follower.start()
        if answer_log:
            answer_log.start()
        yield
        has_ended.set()
        if answer_log:
            await asyncio.to_thread(answer_log.close)
        if follower.is_alive():  # a thread that frees a tensor while Python exits aborts the process
            await asyncio.to_thread(follower.join, _STOP_SECONDS)

    app = FastAPI(title="dist-gnn", redoc_url=None, lifespan=lifespan)
    metrics = Metrics(live)
    answer_log = AnswerLog(log_to, metrics.count_logged) if log_to else None
    pool = ThreadPoolExecutor(_THREADS, "predict", limit_threads)
    waiting = 0
    request_body = {"required": True, "content": {"application/json": {"schema": REQUEST_SCHEMA}}}

    @app.get("/health")
    async def health() -> dict[str, Any]:
        if live.role and not await asyncio.to_thread(live.predictor.reaches_all_shards):
            raise _shard_missing()
        # Anyone may ask this, so only the log names the files.
        refusal = {"problem": "A new graph or model was refused. The log says why."} if live.problem else {}
        return {"status": "ok"} | versions_of(live.predictor) | refusal

    @app.get("/metrics", response_class=PlainTextResponse)
    async def counts() -> Response:
        return Response(await asyncio.to_thread(metrics.text), media_type=CONTENT_TYPE_LATEST)

    async def predict(request: Request) -> Response:
        """Predict new or stored nodes. Nothing is stored, and no request affects another."""
        started = time.perf_counter()
        status = 500
        try:
            response = await admitted(request)
            status = response.status_code
            return response
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            metrics.count(status, time.perf_counter() - started)

    async def admitted(request: Request) -> Response:
        """The response to a request that has the token and finds room in the queue."""
        nonlocal waiting
        bearer = await _BEARER(request) if token else None
        if token and not (bearer and hmac.compare_digest(bearer.credentials.encode(), token.encode())):
            raise HTTPException(
                401, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"}
            )
        if waiting >= MAX_QUEUE:
            raise HTTPException(
                503, f"{MAX_QUEUE} requests are already waiting. Try again.", {"Retry-After": "1"}
            )
        waiting += 1
        try:
            body = await _body(request)
            return await asyncio.wrap_future(
                pool.submit(_answered, live.predictor, body, request.scope["path"], answer_log)
            )
        finally:
            waiting -= 1

    # The plain route answers, since it skips FastAPI's work on arguments. The second is only for /docs.
    app.router.routes.insert(0, Route("/predict", predict, methods=["POST"]))
    app.post(
        "/predict",
        response_model=Answer,
        dependencies=[Depends(_BEARER)],
        openapi_extra={"requestBody": request_body},
    )(predict)
    app.post(
        "/explain",
        name="explain",
        description="Explain the last node that the body asks about.",
        dependencies=[Depends(_BEARER)],
        openapi_extra={"requestBody": request_body},
    )(predict)
    return app
