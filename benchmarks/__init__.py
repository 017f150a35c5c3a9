"""tokenmill beside llama.cpp and OpenVINO GenAI. See docs/benchmarking.md."""
