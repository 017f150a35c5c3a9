"""Constraints on which token may come next: grammars, allowed tokens and bad words."""
