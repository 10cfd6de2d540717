"""What Arrow cannot ask of an object store: a conditional write, and a delete that touches nothing else."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import obstore
from obstore import exceptions
from obstore.store import GCSStore, S3Store, from_url

from dist_gnn.errors import Outage, UserError, without_secrets
from dist_gnn.files.failures import retry_seconds


def _s3_credentials(key: str | None, secret: str | None) -> dict[str, Any]:
    """The URI's credentials, or else those that AWS's default chain finds. obstore alone skips ~/.aws."""
    if key and secret:
        return {"access_key_id": unquote(key), "secret_access_key": unquote(secret)}
    from botocore.session import Session
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = Session()
    if session.get_credentials() is None:
        return {"skip_signature": True}
    return {"credential_provider": Boto3CredentialProvider(session, ttl=timedelta(minutes=10))}


@lru_cache
def _bucket(root: str, region: str | None, seconds: float) -> Any:
    """The obstore bucket for a URI in the form that `pyarrow.fs` takes."""
    parts = urlsplit(root)
    query = dict(parse_qsl(parts.query))
    settings: dict[str, Any] = {
        "client_options": {"allow_http": True},
        "retry_config": {"max_retries": 1000, "retry_timeout": timedelta(seconds=seconds)},
    }
    if endpoint := query.get("endpoint_override"):
        endpoint = endpoint if "://" in endpoint else f"{query.get('scheme', 'https')}://{endpoint}"
        settings["endpoint" if parts.scheme == "s3" else "base_url"] = endpoint
    name = parts.netloc.rpartition("@")[2]
    if parts.scheme == "s3":
        credentials = _s3_credentials(parts.username, parts.password)
        return S3Store(name, region=region or "us-east-1", **credentials, **settings)
    if parts.scheme in ("gs", "gcs"):
        if parts.username == "anonymous":  # with `skip_signature`, a write would still fetch a token
            settings["credential_provider"] = lambda: {"token": "anonymous", "expires_at": None}
        return GCSStore(name, **settings)
    return from_url(root, **settings)


class ObjectStore:
    """The objects in one folder."""

    def __init__(self, folder: str, region: str | None) -> None:
        parts = urlsplit(folder)
        self._folder = without_secrets(folder)
        self._prefix = unquote(parts.path).strip("/")
        try:
            self._bucket = _bucket(parts._replace(path="").geturl(), region, retry_seconds())
        except exceptions.BaseError as error:
            raise self._unsafe(str(error).splitlines()[0]) from None

    def _unsafe(self, why: str) -> UserError:
        return UserError(
            f"Cannot write safely to {self._folder}: {why}. Two commands could then destroy each other's "
            "work. Use a disk, or a store that honours conditional writes, as S3 and GCS do."
        )

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".lstrip("/")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, NotImplementedError) as error:
            why = without_secrets(str(error).splitlines()[0])
            if isinstance(error, exceptions.GenericError):
                raise Outage(
                    f"Could not write {self._folder}: {why}. Is the store up at that address?"
                ) from None
            raise UserError(f"Cannot write {self._folder}: {why}. Check the path and access.") from None

    def _put(self, name: str, content: bytes, condition: Any) -> bool:
        with suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError):
            obstore.put(self._bucket, self._key(name), content, mode=condition, use_multipart=False)
            return True
        return False

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Write `new`, if the object still holds `old`. None stands for no object."""
        with self._reporting():
            if old is None:
                return self._put(name, new, "create")
            found = obstore.get(self._bucket, self._key(name))
            version = {
                kind: value for kind, value in found.meta.items() if kind in ("e_tag", "version") and value
            }
            return found.bytes() == old and self._put(name, new, version)

    def check_conditions(self, probe: str) -> None:
        """Refuse a store that ignores the conditions of writes. The test writes an object named `probe`."""
        content = uuid.uuid4().bytes
        with self._reporting():
            # Several tries, since another command's sweep may remove the probe between two.
            creates_twice = all(self._put(probe, content, "create") for _ in range(4))
            replaces_any = self._put(probe, content, {"e_tag": '"0"', "version": "1"})
        self.remove([probe])
        if creates_twice or replaces_any:
            raise self._unsafe("it ignores the condition of a write")

    def remove(self, names: Sequence[str]) -> None:
        with self._reporting():
            for name in names:
                with suppress(FileNotFoundError):
                    obstore.delete(self._bucket, self._key(name))
