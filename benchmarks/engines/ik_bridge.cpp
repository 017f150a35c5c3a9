// The calls of ik_llama.cpp that pass structs, for ctypes. Those structs change often, so this is
// compiled against the headers of the build that is timed.
#include <cstdint>
#include <vector>

#include "llama.h"

extern "C" {

// As `--run-time-repack` does it.
llama_model* bridge_load(const char* path) {
  llama_backend_init();
  llama_model_params params = llama_model_default_params();
  params.repack_tensors = true;
  params.use_mmap = false;
  return llama_model_load_from_file(path, params);
}

llama_context* bridge_context(llama_model* model, int threads, int tokens, int rows, int slots) {
  llama_context_params params = llama_context_default_params();
  params.n_threads = params.n_threads_batch = threads;
  params.n_ctx = tokens;
  params.n_batch = rows;
  params.n_seq_max = slots;
  params.flash_attn = true;
  return llama_init_from_model(model, params);
}

// Each row is a token, its position, its sequence, and whether its logits are wanted.
int bridge_decode(llama_context* context, const int32_t (*rows)[4], int count) {
  llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < count; ++i) {
    batch.token[i] = rows[i][0];
    batch.pos[i] = rows[i][1];
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = rows[i][2];
    batch.logits[i] = rows[i][3];
  }
  const int status = llama_decode(context, batch);
  llama_batch_free(batch);
  return status;
}

// Copies sequence 0 of one context into another.
bool bridge_copy(llama_context* source, llama_context* target) {
  std::vector<uint8_t> state(llama_state_seq_get_size(source, 0, 0));
  const size_t size = llama_state_seq_get_data(source, state.data(), state.size(), 0, 0);
  return size && llama_state_seq_set_data(target, state.data(), size, 0, 0);
}
}
