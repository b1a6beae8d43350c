// Tensors as validation sees them: raw dtype codes, strides, and copies of awkward layouts.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/format.h"

namespace torch_ck::ops {

using torch::stable::Tensor;
using Shape = std::vector<int64_t>;
using Dims = std::span<const int64_t>;

// c10::ScalarType's codes. The 2.10 ABI's own enum throws on E8M0 and FP4.
enum class Dtype : int32_t {  // NOLINT(performance-enum-size): unboxed from an int32_t
  kUInt8 = 0,
  kInt8 = 1,
  kInt16 = 2,
  kInt32 = 3,
  kInt64 = 4,
  kFloat16 = 5,
  kFloat32 = 6,
  kFloat64 = 7,
  kBool = 11,
  kBFloat16 = 15,
  kE5M2 = 23,
  kE4M3 = 24,
  kE5M2Fnuz = 25,
  kE4M3Fnuz = 26,
  kE8M0 = 44,
  kFp4Pairs = 45,
};

struct Place {
  int32_t type = 0;
  int32_t index = 0;

  bool operator==(const Place&) const = default;
};

std::string text(Dtype dtype);
std::string text(Place place);
std::string text(Dims dims);
inline std::string text(const Shape& shape) { return text(Dims(shape)); }
inline std::string text(int64_t value) { return std::to_string(value); }
inline std::string text(const char* words) { return words; }
inline std::string text(const std::string& words) { return words; }

// Reaches Python as RuntimeError.
template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw std::runtime_error(("torch_ck: " + ... + text(parts)));
}

// Returns what `check` returns, and appends `where` to a refusal.
template <typename Check, typename... Parts>
auto in_context(Check check, const Parts&... where) {
  try {
    return check();
  } catch (const std::runtime_error& refusal) {
    throw std::runtime_error(refusal.what() + (std::string(" (") + ... + text(where)) + ")");
  }
}

// Takes PyTorch's name without "torch.".
std::optional<Dtype> dtype_named(const std::string& name);

// Nothing for dtypes that no argument accepts. uint8 gives kUInt8, which the caller interprets.
std::optional<Format> format_of(Dtype dtype);

int64_t product(Dims dims);

// Borrows from its tensor.
struct View {
  View(const char* argument, const Tensor& tensor);

  [[nodiscard]] int rank() const { return static_cast<int>(sizes.size()); }
  [[nodiscard]] int64_t numel() const { return product(sizes); }
  [[nodiscard]] Dims leading() const { return sizes.first(sizes.size() - 1); }

  const char* name;
  void* data = nullptr;
  Dtype dtype{};
  int64_t element_bytes = 0;
  Place place;
  Dims sizes;
  Dims strides;
};

std::optional<View> view_if_present(const char* argument, const std::optional<Tensor>& tensor);

// Refuses anything but float32, bfloat16 and float16.
Format float_format(const char* argument, Dtype dtype);

// Refuses an M, N or K above 2^31 - 1.
int checked_extent(const char* axis, int64_t extent);

void require_same_place(const View& view, const View& reference);

Tensor empty(Dims sizes, Dtype dtype, Place place);

// The stride of adjacent axes taken as one, if there is one; `if_single` for one element.
std::optional<int64_t> merged_stride(Dims sizes, Dims strides, int64_t if_single);

// Whether the last axis has stride 1, or needs none.
bool has_dense_rows(const View& view);

// Both move bits and convert nothing, so they serve dtypes that PyTorch has no kernels for.
void copy_bits(const View& target, const View& source);
void fill_bits(const View& target, uint32_t code);

struct Matrix {
  const void* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;  // both in elements
  int64_t column_stride;
};

// Owns the copies that one call needs. They may be freed once its kernels are queued, since
// PyTorch's allocator reuses memory in stream order.
class Copies {
 public:
  View dense(const View& view);

  // The first `row_axes` axes as rows and the rest as columns, in place where the strides allow.
  Matrix matrix(const View& view, int row_axes);
  // The same with the axes taken in `order`.
  Matrix matrix(const View& view, int row_axes, std::initializer_list<int> order);
  // The last axis as columns, with stride 1.
  Matrix rows(const View& view);

 private:
  std::vector<Tensor> tensors_;
};

}  // namespace torch_ck::ops
