"""Importing a module of routes adds them to the table. Paths are tried in this order, the busiest first."""

# isort: off
from tapewire.app.http import command_routes, stream_routes, tensor_routes, context_routes, storage_routes  # noqa: F401
from tapewire.app.http import graph_routes  # noqa: F401
from tapewire.app.http import model_routes, umbridge_routes  # noqa: F401
from tapewire.app.http.routing import ROUTES

__all__ = ["ROUTES"]
