"""One folder per API: `schema` has its wire format, and `route` its handlers and writers.

Requests are pydantic models. Replies are typed dictionaries: they describe the OpenAPI page just
as well, and cost nothing to build for each token.
"""
