"""vLLM's import path for the results."""

from tokenmill.frontend.outputs import CompletionOutput, Logprob, RequestOutput

__all__ = ["CompletionOutput", "Logprob", "RequestOutput"]
