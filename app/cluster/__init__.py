"""Contexts on a Dask cluster. Only `--workers` and `--scheduler` import this package.

    front end   `front` picks a request's worker, `relay` passes it over a `link`, `membership` holds the Dask client
    scheduler   `directory`, a plugin, keeps the `seats`: which worker holds which context
    worker      `station`, a plugin, runs a `host` (an ordinary Service and its endpoints) and one of `actors` per seat

`models` are evaluated on any worker, and the directory's `register` says which copy is current.
The `replica_` modules run a context's replicas on other workers: `placement` and `links` at its home, `guests` there.
`calls` has the typed calls between them all, and `local` starts and supervises a cluster on one machine.
"""
