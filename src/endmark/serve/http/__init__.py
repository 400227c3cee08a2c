"""The HTTP layer: routes, access control and request limits."""
