"""vLLM's older names for that call. Here a process group ends with its `LLM`. Public."""

from tokenmill.distributed import cleanup_dist_env_and_memory

destroy_model_parallel = destroy_distributed_environment = cleanup_dist_env_and_memory

__all__ = ["destroy_distributed_environment", "destroy_model_parallel"]
