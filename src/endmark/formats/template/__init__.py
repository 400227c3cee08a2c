"""Renders untrusted chat templates, within limits, on conversations made of markers."""
