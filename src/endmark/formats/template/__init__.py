"""Renders untrusted chat templates on fixed probe chats, in a process with time and memory limits."""
