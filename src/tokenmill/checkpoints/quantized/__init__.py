"""Quantized safetensors checkpoints, presented as ordinary weights."""
