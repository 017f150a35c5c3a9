"""Speculative decoding: proposes the next tokens, so that one step can verify several."""
