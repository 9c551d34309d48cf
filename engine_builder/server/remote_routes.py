"""The cache as a read-only remote, under the names that docs/remotes.md gives."""

import contextlib
import os
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Response
from fastapi.responses import FileResponse

from engine_builder.cache.inventory import HEX
from engine_builder.cache.store import FORMAT, DamageError, Store
from engine_builder.cache.sweep import BLOB
from engine_builder.remote.signing import Signer

_Digest = Annotated[str, Path(pattern=f"^{HEX}$")]


def remote_routes(store: Store, signer: Signer | None) -> APIRouter:
    router = APIRouter(prefix=f"/v{FORMAT}", tags=["remote"])

    @router.get("/entries/{group}/index.json")
    def variants(group: _Digest) -> list[str]:
        """The manifests of one group."""
        return [path.name for path in store.manifest_paths(group)]

    @router.get("/entries/{group}/{key}.json")
    def manifest(group: _Digest, key: _Digest) -> Response:
        """A whole entry's manifest, signed if the server has a key."""
        with contextlib.suppress(DamageError):
            if found := store.read(store.entries / group / f"{key}.json"):
                store.check(found)
                store.record_use(key)
                return Response(found.encode(signer.sign(found) if signer else None), media_type="application/json")
        raise HTTPException(404, "There is no such entry.")

    @router.head("/blobs/{name}", include_in_schema=False)
    @router.get("/blobs/{name}", response_class=FileResponse)
    def blob(name: Annotated[str, Path(pattern=f"^{BLOB}$")]) -> Response:
        """A file, by its digest. Range requests work."""
        if not os.path.isfile(store.blobs / name) or os.path.islink(store.blobs / name):
            raise HTTPException(404, "There is no such file.")
        return FileResponse(store.blobs / name, media_type="application/octet-stream")

    return router
