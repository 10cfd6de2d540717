"""What Arrow cannot ask of an object store: a conditional write, and a delete that touches nothing else."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urlsplit

import obstore
from obstore import exceptions
from obstore.store import from_url

from dist_gnn.errors import Outage, UserError, without_secrets
from dist_gnn.files.outages import retry_seconds

_AZURE = ("abfs", "abfss")
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def _azure_address(parts: SplitResult, query: Mapping[str, str]) -> tuple[str, str, dict[str, str]]:
    """The container, the path and obstore's options, from any form of Azure URI that Arrow opens."""
    path = unquote(parts.path)
    host = parts.netloc.rpartition("@")[2]
    name, _, domain = host.partition(".")
    if domain == "blob.core.windows.net":  # account.blob.…/container/path
        account, authority = name, f".{domain}"
    elif domain == "dfs.core.windows.net":  # container@account.dfs.…/path
        account, authority, path = name, ".blob.core.windows.net", f"{parts.username}{path}"
    elif domain or parts.port:  # account@host/container/path
        account, authority = parts.username or "", host
    else:  # account@container/path
        account, authority, path = parts.username or "", ".blob.core.windows.net", host + path
    authority = query.get("blob_storage_authority", authority)
    scheme = "http" if query.get("enable_tls", "true").lower() in ("false", "0") else "https"
    server = account + authority if authority.startswith(".") else f"{authority}/{account}"
    options = {"account_name": account, "endpoint": f"{scheme}://{server}"}
    options |= {key: query[key] for key in ("tenant_id", "client_id", "client_secret") if key in query}
    if "sig" in query:
        options["sas_key"] = urlencode({key: value for key, value in query.items() if key.startswith("s")})
    if query.get("credential_kind") == "anonymous":
        options["skip_signature"] = "true"
    if query.get("credential_kind") == "cli":
        options["use_azure_cli"] = "true"
    container, _, path = path.strip("/").partition("/")
    return f"az://{container}", path, options


def _address(uri: str, region: str | None) -> tuple[str, str, dict[str, str]]:
    """The bucket, the path and obstore's options, from a URI in the form that `pyarrow.fs` takes."""
    parts = urlsplit(uri)
    query = dict(parse_qsl(parts.query))
    if parts.scheme in _AZURE:
        return _azure_address(parts, query)
    scheme = "gs" if parts.scheme == "gcs" else parts.scheme
    options = {"region": region or "us-east-1"} if scheme == "s3" else {}
    if endpoint := query.get("endpoint_override"):
        endpoint = endpoint if "://" in endpoint else f"{query.get('scheme', 'https')}://{endpoint}"
        options["endpoint" if scheme == "s3" else "base_url"] = endpoint
    if scheme == "s3" and parts.username and parts.password:
        options |= {"access_key_id": unquote(parts.username), "secret_access_key": unquote(parts.password)}
    if scheme == "gs" and parts.username == "anonymous":
        options["skip_signature"] = "true"
    return f"{scheme}://{parts.netloc.rpartition('@')[2]}", unquote(parts.path).strip("/"), options


def _credential_provider(bucket: str, options: Mapping[str, str]) -> Callable[[], Any] | None:
    """A function that gets credentials through the vendor's own library, or None.

    By itself, obstore would not read ~/.aws, or use Google's federated credentials.
    """
    if bucket.startswith("s3:") and "access_key_id" not in options:
        from botocore.session import Session
        from obstore.auth.boto3 import Boto3CredentialProvider

        session = Session()
        return (
            Boto3CredentialProvider(session, ttl=timedelta(minutes=10)) if session.get_credentials() else None
        )
    if bucket.startswith("gs:") and "skip_signature" in options:
        # Even anonymous writes make obstore fetch a token, so give it a dummy.
        return lambda: {"token": "anonymous", "expires_at": None}
    if bucket.startswith("gs:"):
        import google.auth
        from google.auth.exceptions import GoogleAuthError, TransportError
        from obstore.auth.google import GoogleCredentialProvider

        try:
            provider = GoogleCredentialProvider(google.auth.default(_GOOGLE_SCOPES)[0])
            provider()  # try it now, because obstore would report refused credentials as an outage
        except TransportError as error:
            raise Outage(f"Could not fetch Google's credentials for {bucket}: {error}") from None
        except GoogleAuthError as error:
            raise UserError(f"Google's credentials for {bucket} do not work: {error}") from None
        return provider
    return None


@lru_cache
def _bucket(bucket: str, options: tuple[tuple[str, str], ...], seconds: float) -> Any:
    settings: dict[str, Any] = dict(options)
    if provider := _credential_provider(bucket, settings):
        settings.pop("skip_signature", None)
        settings["credential_provider"] = provider
    elif bucket.startswith("s3:") and "access_key_id" not in settings:
        settings["skip_signature"] = True
    retry_config: Any = {"max_retries": 1000, "retry_timeout": timedelta(seconds=seconds)}
    return from_url(bucket, client_options={"allow_http": True}, retry_config=retry_config, **settings)


def storage_options(uri: str, region: str | None) -> tuple[str, dict[str, str]]:
    """A plain URI and its options, for libraries that are built on the same Rust crate as obstore."""
    bucket, path, options = _address(uri, region)
    if bucket.startswith("s3:") and "access_key_id" not in options:
        provider = _credential_provider(bucket, options)
        credentials = provider() if provider else {"skip_signature": "true"}
        options |= {key: value for key, value in credentials.items() if isinstance(value, str)}
    return f"{bucket}/{quote(path)}", options | {"allow_http": "true"}


class ObjectStore:
    """The objects in one folder."""

    def __init__(self, folder: str, region: str | None) -> None:
        self._folder = without_secrets(folder)
        bucket, self._prefix, options = _address(folder, region)
        try:
            self._bucket = _bucket(bucket, tuple(options.items()), retry_seconds())
        except exceptions.BaseError as error:
            raise self._unsafe_error(str(error).splitlines()[0]) from None

    def _unsafe_error(self, why: str) -> UserError:
        return UserError(
            f"Cannot write safely to {self._folder}: {why}. Two commands could then destroy each other's "
            "work. Use a disk, or a store that honours conditional writes, as S3, GCS and Azure do."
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
        """Writes an object if the `condition` holds, and returns whether it held."""
        with suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError):
            obstore.put(self._bucket, self._key(name), content, mode=condition, use_multipart=False)
            return True
        return False

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Write `new`, if the object still holds `old`. None stands for no object."""
        with self._reporting():
            if old is None:
                return self._put(name, new, "create")
            current = obstore.get(self._bucket, self._key(name))
            condition = {
                kind: value for kind, value in current.meta.items() if kind in ("e_tag", "version") and value
            }
            return current.bytes() == old and self._put(name, new, condition)

    def check_conditions(self, probe: str) -> None:
        """Refuse a store that ignores the conditions of writes. The test writes an object named `probe`."""
        content = uuid.uuid4().bytes
        with self._reporting():
            # Try several times, because another command's sweep may remove the probe between two tries.
            creates_twice = all(self._put(probe, content, "create") for _ in range(4))
            replaces_any = self._put(probe, content, {"e_tag": '"0"', "version": "1"})
        self.remove([probe])
        if creates_twice or replaces_any:
            raise self._unsafe_error("it ignores the condition of a write")

    def remove(self, names: Sequence[str]) -> None:
        with self._reporting():
            for name in names:
                with suppress(FileNotFoundError):
                    obstore.delete(self._bucket, self._key(name))
