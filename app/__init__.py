"""The service: context actors, HTTP routes, settings and the command line."""
