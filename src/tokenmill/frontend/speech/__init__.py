"""Transcripts of whole recordings, which are decoded one window after another."""
