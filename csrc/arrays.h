// NumPy arrays, used in place. A copy of an `Array` shares its memory and keeps it alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace tokenmill {

namespace nb = nanobind;
using namespace nb::literals;

template <class T, size_t Dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

template <class T>
using Maybe = std::optional<Array<const T>>;

template <class T>
const T* data_of(const Maybe<T>& array) {
  return array ? array->data() : nullptr;
}

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

inline bool within(const int32_t* values, size_t count, int64_t least, int64_t end) {
  return std::all_of(values, values + count, [&](int32_t x) { return least <= x && x < end; });
}

// Reads the arrays that are attributes of a Python object, and keeps them alive.
class Fields {
 public:
  explicit Fields(nb::handle object) : object_(object) {}

  template <class T, size_t Dimensions = 1>
  Array<T, Dimensions> any_length(const char* name) {
    held_.push_back(object_.attr(name));
    return nb::cast<Array<T, Dimensions>>(held_.back(), false);
  }

  template <class T, size_t Dimensions = 1>
  T* get(const char* name, size_t size) {
    const auto array = any_length<T, Dimensions>(name);
    if (array.size() != size) throw std::invalid_argument(std::string(name) + ": wrong length");
    return array.data();
  }

 private:
  nb::handle object_;
  std::vector<nb::object> held_;
};

}  // namespace tokenmill
