"""Serve the cache as a read-only remote, at the paths that docs/dev/formats.md describes."""

import contextlib
import os
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Response
from fastapi.responses import FileResponse

from engine_builder.cache.inventory import DIGEST_PATTERN
from engine_builder.cache.remote.signing import Signer
from engine_builder.cache.store import CACHE_FORMAT, DamageError, Store
from engine_builder.cache.sweep import BLOB_NAME_PATTERN

_Digest = Annotated[str, Path(pattern=f"^{DIGEST_PATTERN}$")]


def remote_routes(store: Store, signer: Signer | None) -> APIRouter:
    router = APIRouter(prefix=f"/v{CACHE_FORMAT}", tags=["remote"])

    @router.get("/entries/{group}/index.json")
    def variants(group: _Digest) -> list[str]:
        """List the file names of the manifests in one group."""
        return [path.name for path in store.manifest_paths(group)]

    @router.get("/entries/{group}/{key}.json")
    def manifest(group: _Digest, key: _Digest) -> Response:
        """Return the manifest of a complete entry. The server signs it only if it was built here."""
        with contextlib.suppress(DamageError):
            if entry := store.read(store.entries / group / f"{key}.json"):
                store.check(entry)
                store.record_use(key)
                signature = signer.sign(entry) if signer and store.was_built_here(entry) else None
                return Response(entry.encode(signature), media_type="application/json")
        raise HTTPException(404, "There is no such entry.")

    @router.head("/blobs/{name}", include_in_schema=False)
    @router.get("/blobs/{name}", response_class=FileResponse)
    def blob(name: Annotated[str, Path(pattern=f"^{BLOB_NAME_PATTERN}$")]) -> Response:
        """Return a file by its digest. Range requests are supported."""
        path = store.blobs / name
        if not os.path.isfile(path) or os.path.islink(path):
            raise HTTPException(404, "There is no such file.")
        return FileResponse(path, media_type="application/octet-stream")

    return router
