"""What several APIs share: request fields, logprobs, and the model that is served."""
