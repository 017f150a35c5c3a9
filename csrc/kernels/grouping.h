// Brings together the rows that use the same adapter or expert.
#pragma once

#include "simd/vector.h"

namespace tokenmill::TOKENMILL_ISA {

// Items `order[first]` to `order[first + count - 1]`, which all have this key.
struct Run {
  int key, first, count;
};

// A stable counting sort of items by keys below `keys`, cut into runs of at most `longest`.
// Items with a negative key are left out.
class Grouping {
 public:
  Grouping(int items, int keys, int longest) : items_(items), keys_(keys), longest_(longest) {}

  size_t bytes() const {
    const size_t most_runs = min(keys_, items_) + items_ / longest_;
    return round_up(sizeof(int32_t) * (items_ + keys_) + sizeof(Run) * most_runs, 64);
  }

  void sort(const int32_t* item_keys, std::byte* memory) {
    order = reinterpret_cast<int32_t*>(memory);
    int32_t* next = order + items_;
    runs = reinterpret_cast<Run*>(next + keys_);
    std::memset(next, 0, sizeof(int32_t) * keys_);
    for (int item = 0; item < items_; ++item) {
      if (item_keys[item] >= 0) ++next[item_keys[item]];
    }
    for (int key = 0, first = 0; key < keys_; ++key) {
      int left = next[key];
      next[key] = first;
      for (int pieces = ceil_div(left, longest_); pieces > 0; --pieces) {
        const int count = left / pieces;
        runs[run_count++] = {key, first, count};
        first += count;
        left -= count;
      }
    }
    for (int item = 0; item < items_; ++item) {
      if (item_keys[item] >= 0) order[next[item_keys[item]]++] = item;
    }
  }

  int32_t* order = nullptr;
  Run* runs = nullptr;
  int run_count = 0;

 private:
  int items_, keys_, longest_;
};

}  // namespace tokenmill::TOKENMILL_ISA
