"""What becomes of each option of vLLM 0.36, and of older ones that deployments still carry.

`screening.py` explains the keys. An option that `EngineArgs` or a command has is honoured without
a row. `docs/from-vllm.md` shows this table, and a test keeps the two in step.
"""

from collections.abc import Iterator

from tokenmill.config.screening import (
    AT_DEFAULT,
    Accepted,
    Arity,
    Refused,
    Renamed,
    Rules,
    Verdict,
)


def _rows(
    verdict: Verdict, options: str = "", *, switches: str = "", lists: str = ""
) -> Iterator[tuple[str, Verdict, Arity]]:
    """`options` take one value. `name=a|b` is short for `name=a name=b`."""
    groups: dict[Arity, str] = {"value": options, "switch": switches, "list": lists}
    for arity, keys in groups.items():
        for key in keys.split():
            name, equals, values = key.partition("=")
            yield from ((name + equals + value, verdict, arity) for value in values.split("|"))


def _within(option: str, keys: str) -> str:
    return " ".join(f"{option}.{key}" for key in keys.split())


SHORT_FLAGS = {
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-r": "node_rank",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}

_INTERNAL = Accepted("only tunes vLLM's internals")
_DIAGNOSTIC = Accepted("only adds to vLLM's diagnostics")
_ALWAYS = Accepted("tokenmill does this anyway")
_LOG_LEVEL = Accepted("TOKENMILL_LOGGING_LEVEL sets the level")
_FOR_SERVERS = Accepted("only a server uses it")
_MISSING = Refused("tokenmill lacks this feature; remove it")
_OTHER_MEDIA = Accepted("it concerns video, or only tunes vLLM's handling of media")
_NO_PLUGINS = Refused("classes written for vLLM cannot run here; remove it")
_MANY_HOSTS = (
    "one command starts every worker; to use several hosts, start Ray on them and set "
    "distributed_executor_backend to ray"
)

_HONOURED = Rules(
    *_rows(Renamed("runner", "generate"), "task=generate"),
    *_rows(Renamed("runner", "pooling"), "task=embed|embedding|score convert=embed"),
    *_rows(Renamed("pooler_config.task", "classify"), "task=classify convert=classify"),
    *_rows(Renamed("pooler_config"), "override_pooler_config"),
    *_rows(Renamed("max_model_len", -1), "max_model_len=auto"),
    *_rows(Renamed("dtype", "bfloat16"), "dtype=torch.bfloat16"),
    *_rows(Renamed("dtype", "float16"), "dtype=torch.float16"),
    *_rows(Renamed("dtype", "float32"), "dtype=torch.float32"),
    *_rows(Renamed("kv_cache_dtype", "float16"), "kv_cache_dtype=bfloat16"),
    *_rows(
        Renamed("kv_cache_dtype", "int8"),
        "kv_cache_dtype=fp8|fp8_e4m3|fp8_e5m2|fp8_per_token_head|int8_per_token_head",
    ),
    *_rows(Renamed("quantization", "awq"), "quantization=awq|awq_marlin|auto_awq"),
    *_rows(
        Renamed("quantization", "fp8"), "quantization=fp8_per_tensor|fp8_per_channel|fp8_per_block"
    ),
    *_rows(Renamed("quantization", "gptq"), "quantization=gptq|gptq_marlin|auto_gptq"),
    *_rows(Renamed("quantization", "modelopt"), "quantization=modelopt_fp4|modelopt_mxfp8"),
    *_rows(
        Renamed("load_format", "safetensors"),
        "load_format=fastsafetensors|instanttensor|runai_streamer",
    ),
    *_rows(Renamed("gpu_memory_utilization"), "device_memory_utilization"),
    *_rows(Renamed("hf_overrides.rope_scaling"), "rope_scaling"),
    *_rows(Renamed("hf_overrides.rope_theta"), "rope_theta"),
    *_rows(Renamed("reasoning_parser"), "structured_outputs_config.reasoning_parser"),
    *_rows(Renamed("compilation_config.mode"), "compilation_config.level"),
    *_rows(Renamed("compilation_config.cudagraph_capture_sizes"), lists="cudagraph_capture_sizes"),
    *_rows(Renamed("speculative_config.method"), "spec_method"),
    *_rows(Renamed("speculative_config.model"), "spec_model speculative_model"),
    *_rows(
        Renamed("speculative_config.num_speculative_tokens"), "spec_tokens num_speculative_tokens"
    ),
    *_rows(Renamed("speculative_config.prompt_lookup_min"), "ngram_prompt_lookup_min"),
    *_rows(Renamed("speculative_config.prompt_lookup_max"), "ngram_prompt_lookup_max"),
    *_rows(Renamed("speculative_config.method", "ngram"), "speculative_config.method=ngram_gpu"),
    *_rows(
        Renamed("distributed_executor_backend", "ray"),
        "data_parallel_backend=ray",
        switches="worker_use_ray",
    ),
)

_ACCEPTED = Rules(
    *_rows(
        AT_DEFAULT,
        """task=auto convert=auto|none tokenizer_mode=auto|hf|slow|fast
        worker_cls=auto nnodes=1
        per_request_spec_decode_metrics=none
        chat_template_content_format=auto|string|openai enable_prefix_caching=none enable_lora=none
        enforce_eager=none max_num_seqs=none max_num_queued_reqs=none gpu_memory_utilization=none
        structured_outputs_config.reasoning_parser=""",
    ),
    *_rows(
        Accepted("a checkpoint's code never runs"), "code_revision", switches="trust_remote_code"
    ),
    *_rows(
        Accepted("the checkpoint's files tell its format"),
        "load_format=pt|hf|gguf|mistral|npcache config_format quantization=moe_wna16",
        switches="allow_deprecated_quantization",
    ),
    *_rows(
        _ALWAYS,
        switches="enable_reasoning enable_lora_embedding_modules disable_log_requests",
    ),
    *_rows(
        Accepted("structured output always uses llguidance"),
        """guided_decoding_backend structured_outputs_config.backend
        structured_outputs_config.disable_fallback""",
        switches="guided_decoding_disable_fallback",
    ),
    *_rows(
        Accepted("nothing is swapped, and only cpu_offload_gb offloads"),
        """swap_space offload_backend offload_group_size offload_num_in_group
        offload_prefetch_step kv_offloading_size kv_offloading_backend preemption_mode""",
        lists="cpu_offload_params offload_params",
    ),
    *_rows(Accepted("kv_cache_memory_bytes sizes the cache"), "num_gpu_blocks_override"),
    *_rows(
        Accepted("tensor_parallel_size splits the experts"),
        """all2all_backend all2all_timeout_seconds eplb_config expert_placement_strategy
        elastic_ep_max_dp_size num_redundant_experts eplb_window_size eplb_step_interval""",
        switches="enable_ep_weight_filter enable_eplb eplb_log_balancedness",
    ),
    *_rows(
        _FOR_SERVERS,
        "shutdown_timeout max_log_len otlp_traces_endpoint",
        switches="disable_log_stats enable_log_requests",
        lists="served_model_name",
    ),
    *_rows(
        Refused(
            "convert the images yourself; transparent pixels are always white",
            tuple({"rgba_background_color": form([255] * 3)} for form in (list, tuple)),
        ),
        "media_io_kwargs.image",
    ),
    *_rows(
        _OTHER_MEDIA,
        """media_io_kwargs mm_processor_cache_type mm_hasher_algorithm mm_processor_device
        mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_encoder_tp_mode
        mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin video_pruning_rate
        video_pruning_method mm_tensor_ipc mm_ipc_gpu_memory_gb default_mm_loras
        encoder_cache_size ec_events_config ec_manager_config""",
        switches="""enable_mm_embeds interleave_mm_strings mm_encoder_fp8_scale_save_every_wrap
        skip_mm_profiling mm_device_do_normalize enable_tower_connector_lora
        disable_chunked_mm_input enable_mm_processor_stats disable_mm_preprocessor_cache
        enable_multimodal_encoder_data_parallel""",
    ),
    *_rows(
        _DIAGNOSTIC,
        """show_hidden_metrics_for_version kv_cache_metrics_sample custom_histogram_buckets
        jit_monitor_mode profiler_config watchdog_config""",
        switches="""aggregate_engine_logging kv_cache_metrics cudagraph_metrics enable_mfu_metrics
        enable_layerwise_nvtx_tracing enable_logging_iteration_details jit_monitor_verbose
        ray_workers_use_nsight use_tqdm_on_load fail_on_environ_validation""",
        lists="collect_detailed_traces",
    ),
    *_rows(_LOG_LEVEL, "log_level logging_config"),
    # Scheduling and the KV cache.
    *_rows(
        _INTERNAL,
        """block_size prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit
        max_num_scheduled_tokens max_num_active_seqs max_num_partial_prefills
        max_long_partial_prefills pp_microbatch_min_tokens
        max_num_inflight_kv_loads max_async_kv_loads_per_step prefill_schedule_interval
        prefill_hold_ttft_weight prefill_hold_max_wait cache_aware_admission_window
        cache_aware_admission_threshold watermark async_scheduling_depth stream_interval
        num_scheduler_steps num_lookahead_slots scheduler_delay_factor performance_mode""",
        switches="""enable_chunked_prefill long_prefill_token_threshold_adaptive
        scheduler_reserve_full_isl enable_prefill_hold disable_hybrid_kv_cache_manager
        enable_extensible_kv_cache kv_sharing_fast_prefill swa_bounded_replay calculate_kv_scales
        use_v2_block_manager multi_step_stream_outputs disable_async_output_proc""",
        lists="kv_cache_dtype_skip_layers",
    ),
    # Kernels and compilation.
    *_rows(
        _INTERNAL,
        """attention_backend attention_config moe_backend linear_backend kernel_config
        ir_op_priority sparse_indexer_topk_backend gdn_prefill_backend kda_prefill_backend
        kda_decode_backend mamba_config mamba_cache_dtype mamba_ssm_cache_dtype mamba_block_size
        mamba_backend mamba_ssu_algorithm mamba_prefill_backend mamba_cache_philox_rounds
        mamba_cache_mode replayssm_buffer_len engram_config additional_config optimization_level
        max_cudagraph_capture_size max_seq_len_to_capture max_context_len_to_capture
        override_attention_dtype sleep_mode_backend""",
        switches="""disable_cascade_attn enable_flashinfer_autotune monokernel use_fp64_gumbel
        enable_mamba_shared_prefix_checkpoint use_replayssm enable_mamba_cache_stochastic_rounding
        enable_cumem_allocator sleep_mode_offload_cudagraph enable_nccl_comm_suspend""",
        lists="cuda_graph_sizes sleep_preserve_parameter_names",
    ),
    *_rows(
        _INTERNAL,
        _within(
            "compilation_config",
            """pass_config custom_ops splitting_ops backend use_inductor use_cudagraph
            full_cuda_graph debug_dump_path compile_cache_save_format ir_enable_torch_wrap
            compile_mm_encoder cudagraph_mm_encoder encoder_cudagraph_token_budgets
            encoder_cudagraph_max_token_budget encoder_cudagraph_max_vision_items_per_batch
            encoder_cudagraph_max_frames_per_batch cudagraph_decoder_replay
            decoder_replay_cudagraph_capture_sizes decoder_replay_trim_threshold
            use_breakable_cudagraph cudagraph_num_of_warmups prefill_cudagraph_capture_token_sizes
            max_prefill_cudagraph_capture_tokens decode_cudagraph_capture_request_sizes
            max_decode_cudagraph_capture_requests max_decode_cudagraph_capture_tokens
            cudagraph_copy_inputs cudagraph_specialize_lora use_inductor_graph_partition
            max_cudagraph_capture_size dynamic_shapes_config fast_moe_cold_start""",
        ),
    ),
    # Loading, adapters and drafts.
    *_rows(
        _INTERNAL,
        """safetensors_load_strategy safetensors_prefetch_num_threads
        safetensors_prefetch_block_size max_parallel_loading_workers model_loader_extra_config
        pt_load_map_location renderer_num_workers tokenizer_pool_size tokenizer_pool_type
        tokenizer_pool_extra_config max_cpu_loras lora_dtype max_expert_lora_rank
        lora_split_k_reduction max_lora_cls_labels lora_extra_vocab_size
        max_prompt_adapters max_prompt_adapter_token override_neuron_config
        speculative_draft_tensor_parallel_size speculative_max_model_len
        speculative_disable_by_batch_size """
        + _within(
            "speculative_config",
            """draft_tensor_parallel_size max_model_len enforce_eager attention_backend moe_backend
            kv_cache_dtype code_revision disable_by_batch_size disable_padded_drafter_batch
            num_speculative_tokens_per_batch_size use_local_argmax_reduction draft_sample_method
            rejection_sample_method=standard""",
        ),
        switches="""release_weight_page_cache shuffle_safetensors_files fully_sharded_loras
        specialize_active_lora enable_mixed_moe_lora_format enable_moe_shared_loras
        speculative_disable_mqa_scorer disable_logprobs_during_spec_decoding""",
        lists="ignore_patterns",
    ),
    # Processes and their links.
    *_rows(
        _INTERNAL,
        """master_addr master_port distributed_timeout_seconds cpu_distributed_timeout_seconds
        prefill_context_parallel_size decode_context_parallel_size dcp_comm_backend
        dcp_kv_cache_interleave_size cp_kv_cache_interleave_size data_parallel_backend
        data_parallel_address data_parallel_rpc_port dp_sync_interval ubatch_size dbo_schedule
        data_parallel_coordinator_startup_timeout_seconds dbo_decode_token_threshold
        dbo_prefill_token_threshold fault_tolerance_config""",
        switches="""disable_custom_all_reduce numa_bind dcp_q_replicate enable_hc_sp enable_dbo
        enable_batch_sharded_sampling disable_nccl_for_dp_synchronization enable_shm_tensor_arena
        enable_fault_tolerance engine_use_ray""",
        lists="numa_bind_nodes numa_bind_cpus",
    ),
)

_REFUSED = Rules(
    *_rows(
        Refused("set runner to generate or pooling, or give pooler_config a task"),
        "task convert runner=draft",
    ),
    *_rows(
        Refused("load the 16-bit model with quantization int8 or int4"),
        """quantization_config quantization_param_path
        quantization=bitsandbytes|mxfp8|quark|torchao""",
    ),
    *_rows(
        Refused("save the model as safetensors or GGUF, and name that"),
        """model_weights model_share_config
        load_format=tensorizer|sharded_state|runai_streamer_sharded|bitsandbytes""",
    ),
    *_rows(Refused("change the config with hf_overrides"), "hf_config_path"),
    *_rows(
        Refused("the checkpoint's own tokenizer files and chat template are used; remove it"),
        "tokenizer_mode chat_template_config chat_template_content_format",
    ),
    *_rows(
        Refused("set max_model_len to the size of the window"), switches="disable_sliding_window"
    ),
    *_rows(Refused("give each request a logit_bias"), lists="masked_token_ids"),
    *_rows(Refused("limit the queue with max_num_queued_reqs"), "max_num_queued_tokens"),
    *_rows(
        Refused("every module of an adapter is applied; remove it"),
        switches="enable_lora_bias",
        lists="lora_target_modules long_lora_scaling_factors",
    ),
    *_rows(
        Refused("split long inputs, and calibrate or select results, in the client"),
        _within(
            "pooler_config",
            """enable_chunked_processing max_embed_len logit_mean logit_sigma step_tag_id
            returned_token_ids""",
        ),
    ),
    *_rows(
        Refused("set it in each request's structured_outputs"),
        """structured_outputs_config guided_decoding_backend=xgrammar:disable-any-whitespace
        guided_decoding_backend=guidance:disable-any-whitespace
        guided_decoding_backend=guidance:no-additional-properties""",
        switches="""guided_decoding_disable_any_whitespace
        guided_decoding_disable_additional_properties""",
    ),
    *_rows(
        Refused("the chat template tells; serve, run-batch and LLM.chat take a reasoning_parser"),
        "reasoning_parser reasoning_config",
    ),
    *_rows(
        Refused("draft with the method ngram, draft_model, mtp or eagle3"),
        "speculative_config.method=eagle|medusa|mlp_speculator|suffix|dflash",
    ),
    *_rows(Refused("choose the devices with CUDA_VISIBLE_DEVICES"), "device_ids"),
    *_rows(
        Refused(_MANY_HOSTS),
        """nnodes node_rank data_parallel_rank data_parallel_rank=0 data_parallel_start_rank
        data_parallel_size_local=0 distributed_executor_backend=external_launcher""",
        switches="""data_parallel_hybrid_lb data_parallel_external_lb
        data_parallel_multi_port_external_lb enable_elastic_ep""",
    ),
    *_rows(Refused(_MANY_HOSTS, same_as="data_parallel_size"), "data_parallel_size_local"),
    *_rows(
        _NO_PLUGINS,
        """worker_cls worker_extension_cls scheduler_cls model_class_overrides io_processor_plugin
        reasoning_parser_plugin logits_processor_pattern""",
        lists="logits_processors",
    ),
    *_rows(
        _MISSING,
        """weight_transfer_config kv_events_config ec_transfer_config aux_output_config
        watermark_config diffusion_config per_request_spec_decode_metrics""",
        switches="""enable_prompt_embeds enable_return_routed_experts
        return_sampling_mask enable_trace_replay mm_encoder_only tokens_only
        checkpoint_prepare_on_startup enable_prompt_adapter""",
    ),
)

ENGINE_RULES = _HONOURED + _ACCEPTED + _REFUSED
"""For `EngineArgs`, and for every command that loads a model."""

_API_RULES = ENGINE_RULES + Rules(
    *_rows(
        AT_DEFAULT,
        """response_role=assistant tool_strict_level=auto fingerprint_mode=full|hash
        anthropic_disabled_thinking_effort=auto|none enable_auto_tool_choice=false""",
    ),
    *_rows(
        _ALWAYS,
        switches="""enable_auto_tool_choice enable_prompt_tokens_details
        enable_server_load_tracking enable_tokenizer_info_endpoint""",
    ),
    *_rows(_OTHER_MEDIA, switches="trust_request_mm_kwargs"),
    *_rows(_DIAGNOSTIC, switches="enable_log_outputs enable_log_deltas log_error_stack"),
    *_rows(_LOG_LEVEL, "log_config_file"),
    *_rows(
        _INTERNAL,
        "cohere_format fingerprint_value",
        switches="cohere_is_reasoning_model",
    ),
    *_rows(Refused("set it in each request"), switches="return_tokens_as_token_ids"),
    *_rows(
        Refused("set stream_options.include_usage in each request"),
        switches="enable_force_include_usage",
    ),
    *_rows(Refused("give each tool strict: true"), "tool_strict_level"),
    *_rows(
        Refused("leave the tools out of such a request"),
        switches="exclude_tools_when_tool_choice_none",
    ),
    *_rows(Refused("give the template as chat_template"), switches="trust_request_chat_template"),
    *_rows(Refused("limit the size of a request with max_body_bytes"), "max_tokenize_tokens"),
    *_rows(_NO_PLUGINS, "tool_parser_plugin"),
    *_rows(
        _MISSING,
        """response_role reasoning_effort_map anthropic_disabled_thinking_effort tool_server
        fingerprint_mode prompt_adapters""",
        switches="enable_prompt_token_ids enable_per_request_metrics enable_scale_out",
    ),
)

SERVE_RULES = _API_RULES + Rules(
    *_rows(
        AT_DEFAULT,
        "allowed_methods=['*'] allowed_headers=['*'] enable_request_id_headers=false",
    ),
    *_rows(_ALWAYS, switches="enable_offline_docs"),
    *_rows(_OTHER_MEDIA, "mm_tensor_refs_config"),
    *_rows(_LOG_LEVEL, "uvicorn_log_level"),
    *_rows(Accepted("only probes are left out of the log"), "disable_access_log_for_endpoints"),
    *_rows(
        _INTERNAL,
        """api_server_count h11_max_incomplete_event_size h11_max_header_count
        endpoint_plugin_stop_timeout data_parallel_supervisor_port dp_supervisor_probe_interval_s
        dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold""",
        switches="disable_frontend_multiprocessing enable_flash_late_interaction",
    ),
    *_rows(Refused(_MANY_HOSTS), "api_server_count=0", switches="headless"),
    *_rows(
        Refused("leave this to a reverse proxy in front of the server"),
        "uds root_path middleware ssl_ciphers allowed_methods allowed_headers",
        switches="allow_credentials enable_ssl_refresh disable_fastapi_docs",
    ),
    *_rows(_MISSING, "grpc_port", switches="grpc"),
)

BATCH_RULES = _API_RULES + Rules(
    *_rows(_FOR_SERVERS, "host port url", switches="enable_metrics"),
    *_rows(_INTERNAL, "output_tmp_dir max_inflight"),
)
