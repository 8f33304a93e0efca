"""The pages for browsers, at `/` and `/docs`."""
