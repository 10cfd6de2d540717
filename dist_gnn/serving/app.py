"""The HTTP interface, as a plain ASGI app."""

import asyncio
import hmac
import os
from concurrent.futures import ThreadPoolExecutor

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from dist_gnn.errors import UserError
from dist_gnn.inference.predictor import Predictor
from dist_gnn.kernels.threads import limit_threads
from dist_gnn.sampling.sampler import TooManyEdges
from dist_gnn.serving.messages import Answer, Asked, as_table

MAX_BODY, MAX_QUEUE, BODY_SECONDS = 16 << 20, 64, 30
_THREADS = min(4, os.cpu_count() or 1)
_BEARER = Depends(HTTPBearer(auto_error=False))


async def _body(request: Request) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if max(declared, len(body)) > MAX_BODY:
                    raise HTTPException(
                        413, f"The body is over {MAX_BODY >> 20} MiB. Send fewer nodes at a time."
                    )
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
    return bytes(body)


def _answer(predictor: Predictor, body: bytes) -> str:
    try:
        asked = Asked.model_validate_json(body)
        if not asked.nodes and not asked.pairs:
            raise UserError("nodes is empty. Send at least one row.")
        nodes, edges, pairs = (as_table(getattr(asked, field), field) for field in Asked.model_fields)
        rows = predictor.predict(nodes, edges, pairs=pairs).to_pylist()
    except ValidationError as error:
        problem = error.errors()[0]
        status = {"json_invalid": 400, "too_long": 413}.get(problem["type"], 422)
        raise HTTPException(
            status, f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}"
        ) from None
    except UserError as error:
        raise HTTPException(422, str(error)) from None
    except TooManyEdges as limit:
        remedy = "Send fewer nodes or edges, or serve with --fanouts."
        raise HTTPException(
            413, f"The neighbourhood of these nodes has over {limit} edges. {remedy}"
        ) from None
    for row, sent in zip(rows, asked.pairs or asked.nodes, strict=False):  # 7 stays a number beside "a"
        row |= {
            key: sent[key] for key in ("id", "src", "dst") if key in row and row[key] == str(sent.get(key))
        }
    return Answer(classes=predictor.classes, predictions=rows).model_dump_json()


def build_app(predictor: Predictor, token: str | None) -> FastAPI:
    app, pool, waiting = (
        FastAPI(title="dist-gnn", redoc_url=None),
        ThreadPoolExecutor(_THREADS, "predict", limit_threads),
        0,
    )
    body = {"required": True, "content": {"application/json": {"schema": Asked.model_json_schema()}}}

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post("/predict", response_model=Answer, openapi_extra={"requestBody": body})
    async def predict(request: Request, given: HTTPAuthorizationCredentials | None = _BEARER) -> Response:
        """Predict new nodes. Nothing is stored, and no request affects another."""
        nonlocal waiting
        if token and not (given and hmac.compare_digest(given.credentials.encode(), token.encode())):
            raise HTTPException(
                401, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"}
            )
        if waiting >= MAX_QUEUE:
            raise HTTPException(
                503, f"{MAX_QUEUE} requests are already waiting. Try again.", {"Retry-After": "1"}
            )
        waiting += 1
        try:
            answer = await asyncio.wrap_future(pool.submit(_answer, predictor, await _body(request)))
        finally:
            waiting -= 1
        return Response(answer, media_type="application/json")

    return app
