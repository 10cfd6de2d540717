"""Google's credentials, Azure, mounted buckets and NFS."""

import errno
import json
from pathlib import Path

import psutil
import pytest

from dist_gnn.files import Location
from dist_gnn.files.snapshot import Snapshot
from tests.support import graphs
from tests.support.runs import mistake
from tests.support.stores import Gcs, _listening

FIVE = graphs.five()


def test_gcs_takes_federated_credentials(tmp_path, monkeypatch):
    store = Gcs()
    tokens = set()

    def respond(request, body):
        if request.path.startswith("/bucket"):
            tokens.add(request.headers["Authorization"])
            return store.respond(request, body)
        return 200, {}, json.dumps({"access_token": "federated", "expires_in": 3600}).encode()

    with _listening(respond) as address:
        (tmp_path / "subject").write_text("me")
        credentials = {
            "type": "external_account",
            "audience": "pool",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"http://{address}/token",
            "credential_source": {"file": str(tmp_path / "subject")},
        }
        (tmp_path / "credentials.json").write_text(json.dumps(credentials))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
        Snapshot(Location(f"gs://bucket/pointer?scheme=http&endpoint_override={address}"), None).commit(b"1")
    assert store.objects == {"pointer": b"1"}
    assert tokens == {"Bearer federated"}


@pytest.mark.parametrize(
    "root",
    [
        "abfs://account.blob.core.windows.net/box",
        "abfss://box@account.dfs.core.windows.net",
        "abfs://account@box",
    ],
)
def test_every_form_of_an_azure_uri_names_the_same_blob(root):
    file = Location(root) / "a b/c"
    assert file.opened[1] == "box/a b/c"
    options = {
        "account_name": "account",
        "endpoint": "https://account.blob.core.windows.net",
        "allow_http": "true",
    }
    assert file.storage_options() == ("az://box/a%20b/c", options)


@pytest.mark.parametrize(
    ("mount", "scheme"), [("bucket {} fuse.gcsfuse", "gs://"), ("mountpoint-s3 {} fuse", "s3://")]
)
def test_a_mounted_bucket_is_refused_for_its_uri(mount, scheme, tmp_path, monkeypatch):
    (tmp_path / "self").mkdir()
    lines = ["/dev/sda / ext4", mount.format(tmp_path / "bucket"), f"/dev/sdb {tmp_path}/bucket/disk ext4"]
    (tmp_path / "self/mounts").write_text("".join(f"{line} rw 0 0\n" for line in lines))
    (tmp_path / "link").symlink_to(tmp_path / "bucket")
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    with mistake("mounted", scheme):
        FIVE.store(tmp_path / "link/graph")
    for folder in ("bucket2", "bucket/disk"):
        Snapshot(Location(tmp_path / folder / "pointer"), None).commit(b"1")


def test_a_pointer_that_nfs_calls_stale_is_read_again(tmp_path, monkeypatch):
    (tmp_path / "pointer").write_bytes(b"1")
    read_bytes = Path.read_bytes
    failures = [OSError(errno.ESTALE, "Stale file handle")] * 2

    def stale_at_first(path):
        if failures:
            raise failures.pop()
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", stale_at_first)
    assert Snapshot.read(Location(tmp_path / "pointer")).content == b"1"
    assert not failures
