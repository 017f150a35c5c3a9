# For each route with a body: a `request` or a `form`, and perhaps its `reply` and its `stream`.
# The tests send the requests, and compare the shapes of the replies.

/v1/chat/completions:
  request: {model: MODEL, messages: [{role: user, content: Name a river. One word.}], temperature: 0}
  reply: |
    {
      "id": "chatcmpl-1",
      "created": 1798747056,
      "model": "MODEL",
      "system_fingerprint": "fp_3b61b020cf9d",
      "object": "chat.completion",
      "choices": [
        {
          "index": 0,
          "message": {
            "role": "assistant",
            "content": "Nile",
            "refusal": null,
            "reasoning": null,
            "reasoning_content": null
          },
          "logprobs": null,
          "finish_reason": "stop",
          "stop_reason": null,
          "token_ids": null
        }
      ],
      "usage": {
        "prompt_tokens": 37,
        "completion_tokens": 3,
        "total_tokens": 40,
        "prompt_tokens_details": {
          "cached_tokens": 0
        }
      },
      "prompt_text": null,
      "prompt_token_ids": null,
      "prompt_logprobs": null
    }
  stream: |
    data: {"id":"chatcmpl-1","created":1798747056,"model":"MODEL","system_fingerprint":"fp_3b61b020cf9d","object":"chat.completion.chunk","choices":[{"index":0,"delta":{"reasoning":null,"reasoning_content":null,"role":"assistant","content":""},"logprobs":null,"finish_reason":null,"stop_reason":null,"token_ids":null}],"prompt_text":null,"prompt_token_ids":null,"prompt_logprobs":null}

    data: {"id":"chatcmpl-1","created":1798747056,"model":"MODEL","system_fingerprint":"fp_3b61b020cf9d","object":"chat.completion.chunk","choices":[{"index":0,"delta":{"reasoning":null,"reasoning_content":null,"content":"N"},"logprobs":null,"finish_reason":null,"stop_reason":null,"token_ids":null}]}

    data: {"id":"chatcmpl-1","created":1798747056,"model":"MODEL","system_fingerprint":"fp_3b61b020cf9d","object":"chat.completion.chunk","choices":[{"index":0,"delta":{"reasoning":null,"reasoning_content":null,"content":"ile"},"logprobs":null,"finish_reason":null,"stop_reason":null,"token_ids":null}]}

    data: {"id":"chatcmpl-1","created":1798747056,"model":"MODEL","system_fingerprint":"fp_3b61b020cf9d","object":"chat.completion.chunk","choices":[{"index":0,"delta":{"reasoning":null,"reasoning_content":null},"logprobs":null,"finish_reason":"stop","stop_reason":null,"token_ids":null}]}

    data: [DONE]
/v1/completions:
  request: {model: MODEL, prompt: The capital of France is, max_tokens: 1, temperature: 0}
  reply: |
    {
      "id": "cmpl-1",
      "created": 1798747057,
      "model": "MODEL",
      "system_fingerprint": "fp_3b61b020cf9d",
      "object": "text_completion",
      "choices": [
        {
          "index": 0,
          "text": " Paris",
          "logprobs": null,
          "finish_reason": "length",
          "stop_reason": null,
          "token_ids": null,
          "prompt_token_ids": null,
          "prompt_logprobs": null
        }
      ],
      "usage": {
        "prompt_tokens": 5,
        "completion_tokens": 1,
        "total_tokens": 6,
        "prompt_tokens_details": {
          "cached_tokens": 0
        }
      }
    }
  stream: |
    data: {"id":"cmpl-1","created":1798747057,"model":"MODEL","system_fingerprint":"fp_3b61b020cf9d","object":"text_completion","choices":[{"index":0,"text":" Paris","logprobs":null,"finish_reason":"length","stop_reason":null,"token_ids":null,"prompt_token_ids":null,"prompt_logprobs":null}]}

    data: [DONE]
/v1/responses:
  request: {model: MODEL, input: Name a river. One word., temperature: 0}
  reply: |
    {
      "id": "resp_15ddeb",
      "object": "response",
      "created_at": 1798747057,
      "model": "MODEL",
      "status": "completed",
      "error": null,
      "incomplete_details": null,
      "output": [
        {
          "type": "message",
          "id": "msg_15ddeb_0",
          "status": "completed",
          "role": "assistant",
          "content": [
            {
              "type": "output_text",
              "text": "Nile",
              "annotations": [],
              "logprobs": []
            }
          ]
        }
      ],
      "instructions": null,
      "max_output_tokens": null,
      "metadata": {},
      "parallel_tool_calls": true,
      "previous_response_id": null,
      "temperature": 0.0,
      "top_p": 1.0,
      "tool_choice": "auto",
      "tools": [],
      "usage": {
        "input_tokens": 37,
        "input_tokens_details": {
          "cached_tokens": 32,
          "cache_write_tokens": 0
        },
        "output_tokens": 3,
        "output_tokens_details": {
          "reasoning_tokens": 0
        },
        "total_tokens": 40
      }
    }
  stream: |
    event: response.created
    data: {"type":"response.created","response":{"id":"resp_756fc7","object":"response","created_at":1798747057,"model":"MODEL","status":"in_progress","error":null,"incomplete_details":null,"output":[],"instructions":null,"max_output_tokens":null,"metadata":{},"parallel_tool_calls":true,"previous_response_id":null,"temperature":0.0,"top_p":1.0,"tool_choice":"auto","tools":[]},"sequence_number":0}

    event: response.in_progress
    data: {"type":"response.in_progress","response":{"id":"resp_756fc7","object":"response","created_at":1798747057,"model":"MODEL","status":"in_progress","error":null,"incomplete_details":null,"output":[],"instructions":null,"max_output_tokens":null,"metadata":{},"parallel_tool_calls":true,"previous_response_id":null,"temperature":0.0,"top_p":1.0,"tool_choice":"auto","tools":[]},"sequence_number":1}

    event: response.output_item.added
    data: {"type":"response.output_item.added","output_index":0,"item":{"type":"message","id":"msg_756fc7_0","status":"in_progress","role":"assistant","content":[]},"sequence_number":2}

    event: response.content_part.added
    data: {"type":"response.content_part.added","item_id":"msg_756fc7_0","output_index":0,"part":{"type":"output_text","text":"","annotations":[],"logprobs":[]},"content_index":0,"sequence_number":3}

    event: response.output_text.delta
    data: {"type":"response.output_text.delta","item_id":"msg_756fc7_0","output_index":0,"delta":"N","logprobs":[],"content_index":0,"sequence_number":4}

    event: response.output_text.delta
    data: {"type":"response.output_text.delta","item_id":"msg_756fc7_0","output_index":0,"delta":"ile","logprobs":[],"content_index":0,"sequence_number":5}

    event: response.output_text.done
    data: {"type":"response.output_text.done","item_id":"msg_756fc7_0","output_index":0,"text":"Nile","logprobs":[],"content_index":0,"sequence_number":6}

    event: response.content_part.done
    data: {"type":"response.content_part.done","item_id":"msg_756fc7_0","output_index":0,"part":{"type":"output_text","text":"Nile","annotations":[],"logprobs":[]},"content_index":0,"sequence_number":7}

    event: response.output_item.done
    data: {"type":"response.output_item.done","output_index":0,"item":{"type":"message","id":"msg_756fc7_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Nile","annotations":[],"logprobs":[]}]},"sequence_number":8}

    event: response.completed
    data: {"type":"response.completed","response":{"id":"resp_756fc7","object":"response","created_at":1798747057,"model":"MODEL","status":"completed","error":null,"incomplete_details":null,"output":[{"type":"message","id":"msg_756fc7_0","status":"completed","role":"assistant","content":[{"type":"output_text","text":"Nile","annotations":[],"logprobs":[]}]}],"instructions":null,"max_output_tokens":null,"metadata":{},"parallel_tool_calls":true,"previous_response_id":null,"temperature":0.0,"top_p":1.0,"tool_choice":"auto","tools":[],"usage":{"input_tokens":37,"input_tokens_details":{"cached_tokens":32,"cache_write_tokens":0},"output_tokens":3,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":40}},"sequence_number":9}
/v1/responses/input_tokens:
  request: {model: MODEL, input: Name a river.}
  reply: |
    {
      "object": "response.input_tokens",
      "input_tokens": 34
    }
/v1/messages:
  request: {model: MODEL, messages: [{role: user, content: Name a river. One word.}], max_tokens: 64}
  reply: |
    {
      "id": "msg_47f3f6",
      "type": "message",
      "role": "assistant",
      "model": "MODEL",
      "content": [
        {
          "type": "text",
          "text": "Nile"
        }
      ],
      "stop_reason": "end_turn",
      "stop_sequence": null,
      "usage": {
        "input_tokens": 5,
        "cache_read_input_tokens": 32,
        "cache_creation_input_tokens": 0,
        "output_tokens": 3
      }
    }
  stream: |
    event: message_start
    data: {"type":"message_start","message":{"id":"msg_07f623","type":"message","role":"assistant","model":"MODEL","content":[],"stop_reason":null,"stop_sequence":null,"usage":{"input_tokens":5,"cache_read_input_tokens":32,"cache_creation_input_tokens":0,"output_tokens":1}}}

    event: content_block_start
    data: {"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}}

    event: content_block_delta
    data: {"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"N"}}

    event: content_block_delta
    data: {"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"ile"}}

    event: content_block_stop
    data: {"type":"content_block_stop","index":0}

    event: message_delta
    data: {"type":"message_delta","delta":{"stop_reason":"end_turn","stop_sequence":null},"usage":{"input_tokens":5,"cache_read_input_tokens":32,"cache_creation_input_tokens":0,"output_tokens":3}}

    event: message_stop
    data: {"type":"message_stop"}
/v1/messages/count_tokens:
  request: {model: MODEL, messages: [{role: user, content: Name a river.}]}
  reply: |
    {
      "input_tokens": 34
    }
/v1/embeddings:
  request: {model: MODEL, input: [A river, A mountain]}
/classify:
  request: {model: MODEL, input: What a lovely film!}
/pooling:
  request: {model: MODEL, input: Ada lives in London.}
/v1/score:
  request: {model: MODEL, queries: "Which is a river?", documents: [The Nile, Mont Blanc]}
/v1/rerank: &rerank
  request: {model: MODEL, query: "Which is a river?", documents: [The Nile, Mont Blanc], top_n: 1}
/v2/rerank: *rerank
/tokenize:
  request: {model: MODEL, prompt: Name a river.}
  reply: |
    {
      "count": 4,
      "max_model_len": 8192,
      "tokens": [5820, 253, 4626, 30],
      "token_strs": null
    }
/detokenize:
  request: {model: MODEL, tokens: [5820, 253, 4626, 30]}
  reply: |
    {
      "prompt": "Name a river."
    }
/v1/audio/transcriptions: &speech
  form: {model: MODEL, file: "@speech.wav"}
  stream: |
    data: {"type":"transcript.text.delta","delta":"Hello."}

    data: {"type":"transcript.text.done","text":"Hello."}

    data: [DONE]
/v1/audio/translations: *speech
/api/chat:
  request: {model: MODEL, messages: [{role: user, content: Name a river. One word.}], stream: false}
  reply: |
    {
      "model": "MODEL",
      "created_at": "2026-12-31T19:57:38.792753Z",
      "done": true,
      "message": {
        "role": "assistant",
        "content": "Nile"
      },
      "done_reason": "stop",
      "total_duration": 163053807,
      "load_duration": 23985,
      "prompt_eval_count": 37,
      "prompt_eval_duration": 54105235,
      "eval_count": 3,
      "eval_duration": 99148593
    }
  stream: |
    {"model":"MODEL","created_at":"2026-12-31T19:57:38.877440Z","done":false,"message":{"role":"assistant","content":"N"}}
    {"model":"MODEL","created_at":"2026-12-31T19:57:38.925740Z","done":false,"message":{"role":"assistant","content":"ile"}}
    {"model":"MODEL","created_at":"2026-12-31T19:57:38.973629Z","done":true,"message":{"role":"assistant","content":""},"done_reason":"stop","total_duration":171727557,"load_duration":18537,"prompt_eval_count":37,"prompt_eval_duration":59609281,"eval_count":3,"eval_duration":96276611}
/api/generate:
  request: {model: MODEL, prompt: Name a river. One word., stream: false}
  reply: |
    {
      "model": "MODEL",
      "created_at": "2026-12-31T19:57:39.141530Z",
      "done": true,
      "response": "Nile",
      "done_reason": "stop",
      "context": [1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407, 19712, 8182, 2, 198, 1, 4093, 198, 5820, 253, 4626, 30, 1963, 2229, 30, 2, 198, 1, 520, 9531, 198, 62, 552, 2],
      "total_duration": 165182140,
      "load_duration": 12109742,
      "prompt_eval_count": 37,
      "prompt_eval_duration": 50935370,
      "eval_count": 3,
      "eval_duration": 100363864
    }
  stream: |
    {"model":"MODEL","created_at":"2026-12-31T19:57:39.228059Z","done":false,"response":"N"}
    {"model":"MODEL","created_at":"2026-12-31T19:57:39.269381Z","done":false,"response":"ile"}
    {"model":"MODEL","created_at":"2026-12-31T19:57:39.315986Z","done":true,"response":"","done_reason":"stop","context":[1,9690,198,2683,359,253,5356,5646,11173,3365,3511,308,34519,28,7018,411,407,19712,8182,2,198,1,4093,198,5820,253,4626,30,1963,2229,30,2,198,1,520,9531,198,62,552,2],"total_duration":166725119,"load_duration":16224,"prompt_eval_count":37,"prompt_eval_duration":69939019,"eval_count":3,"eval_duration":88002517}
/api/embed:
  request: {model: MODEL, input: [A river, A mountain]}
/api/embeddings:
  request: {model: MODEL, prompt: A river}
/api/show:
  request: {model: MODEL}
/v1/load_lora_adapter:
  request: {lora_name: sql, lora_path: /adapters/sql}
/v1/unload_lora_adapter:
  request: {lora_name: sql}
/update_weights:
  request: {update_info: {model: /checkpoints/step-100}, weight_version: "100"}
/update_weight_version:
  request: {new_version: "101"}
