"""Ollama's API, as a translation onto the chat, completion and embedding paths."""
