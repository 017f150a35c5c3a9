"""The API's reference: `/openapi.json`, and the page at `/docs` that is drawn from it."""
