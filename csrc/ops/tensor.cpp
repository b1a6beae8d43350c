#include "ops/tensor.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <limits>

namespace torch_ck::ops {
namespace {

struct DtypeRow {
  Dtype dtype;
  const char* name;
  std::optional<Format> format;
};

constexpr std::array<DtypeRow, 16> kDtypes = {{
    {Dtype::kE4M3, "float8_e4m3fn", Format::kE4M3},
    {Dtype::kFloat32, "float32", Format::kFloat32},
    {Dtype::kBFloat16, "bfloat16", Format::kBFloat16},
    {Dtype::kFloat16, "float16", Format::kFloat16},
    {Dtype::kUInt8, "uint8", Format::kUInt8},
    {Dtype::kInt8, "int8", Format::kInt8},
    {Dtype::kE4M3Fnuz, "float8_e4m3fnuz", Format::kE4M3Fnuz},
    {Dtype::kE5M2, "float8_e5m2", Format::kE5M2},
    {Dtype::kE5M2Fnuz, "float8_e5m2fnuz", Format::kE5M2Fnuz},
    {Dtype::kE8M0, "float8_e8m0fnu", Format::kE8M0},
    {Dtype::kFp4Pairs, "float4_e2m1fn_x2", Format::kFp4},
    {Dtype::kInt16, "int16", std::nullopt},
    {Dtype::kInt32, "int32", std::nullopt},
    {Dtype::kInt64, "int64", std::nullopt},
    {Dtype::kFloat64, "float64", std::nullopt},
    {Dtype::kBool, "bool", std::nullopt},
}};

// The same memory as integers of the same width.
Tensor integer_alias(const View& view) {
  Dtype dtype = Dtype::kUInt8;
  if (view.element_bytes == 2) dtype = Dtype::kInt16;
  if (view.element_bytes == 4) dtype = Dtype::kInt32;
  if (view.element_bytes == 8) dtype = Dtype::kInt64;
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      view.data, view.rank(), view.sizes.data(), view.strides.data(), 0,
      static_cast<int32_t>(dtype), view.place.type, view.place.index, &handle));
  return Tensor(handle);
}

// FSDP and offloading shrink a tensor's storage and leave its shape. A subclass has none at all,
// and arrives here in an optional list, which the dispatcher does not look into.
void* checked_memory(const View& view, const Tensor& tensor) {
  AtenTensorHandle handle = tensor.get();
  int64_t offset = 0;
  int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(handle, &offset));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(handle, &bytes));
  int64_t end = offset + 1;
  for (int axis = 0; axis < view.rank(); ++axis) end += (view.sizes[axis] - 1) * view.strides[axis];
  if (end * view.element_bytes > bytes) {
    refuse(view.name, " has a storage of ", bytes,
           " bytes, as if it were freed or offloaded; its "
           "shape ",
           view.sizes, " needs ", end * view.element_bytes);
  }
  void* const data = tensor.data_ptr();
  if (reinterpret_cast<intptr_t>(data) == offset * view.element_bytes) {
    refuse(view.name, " has no memory of its own, like a tensor subclass; expected a plain tensor");
  }
  return data;
}

}  // namespace

std::string text(Dtype dtype) {
  const auto* row = std::ranges::find(kDtypes, dtype, &DtypeRow::dtype);
  return row != kDtypes.end() ? row->name : "number " + text(static_cast<int64_t>(dtype));
}

std::string text(Place place) {
  if (place.type == aoti_torch_device_type_cpu()) return "cpu";
  if (place.type == aoti_torch_device_type_cuda()) return "cuda:" + text(place.index);
  if (place.type == aoti_torch_device_type_meta()) return "meta";
  return "a device of type " + text(place.type);
}

std::string text(Dims dims) {
  std::string list;
  for (const int64_t size : dims) list += (list.empty() ? "" : ", ") + text(size);
  return "[" + list + "]";
}

std::optional<Dtype> dtype_named(const std::string& name) {
  for (const DtypeRow& row : kDtypes) {
    if (name == row.name) return row.dtype;
  }
  return std::nullopt;
}

std::optional<Format> format_of(Dtype dtype) {
  const auto* row = std::ranges::find(kDtypes, dtype, &DtypeRow::dtype);
  return row != kDtypes.end() ? row->format : std::nullopt;
}

int64_t product(Dims dims) {
  int64_t count = 1;
  for (const int64_t size : dims) count *= size;
  return count;
}

View::View(const char* argument, const Tensor& tensor) : name(argument) {
  AtenTensorHandle handle = tensor.get();
  int32_t layout = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(handle, &layout));
  if (layout != aoti_torch_layout_strided()) refuse(name, " is sparse; expected a strided tensor");
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(handle, &code));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(handle, &place.type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(handle, &place.index));
  dtype = static_cast<Dtype>(code);
  element_bytes = static_cast<int64_t>(aoti_torch_dtype_element_size(code));
  const auto size_list = tensor.sizes();
  sizes = Dims(size_list.data(), size_list.size());
  strides = Dims(tensor.strides().data(), size_list.size());
  const bool has_elements = numel() != 0 && place.type != aoti_torch_device_type_meta();
  data = has_elements ? checked_memory(*this, tensor) : tensor.data_ptr();
}

std::optional<View> view_if_present(const char* argument, const std::optional<Tensor>& tensor) {
  if (!tensor) return std::nullopt;
  return View(argument, *tensor);
}

Format float_format(const char* argument, Dtype dtype) {
  if (dtype == Dtype::kBFloat16) return Format::kBFloat16;
  if (dtype == Dtype::kFloat16) return Format::kFloat16;
  if (dtype == Dtype::kFloat32) return Format::kFloat32;
  refuse(argument, " has dtype ", dtype, "; expected bfloat16, float16 or float32");
}

int checked_extent(const char* axis, int64_t extent) {
  constexpr int64_t kLimit = std::numeric_limits<int>::max();
  if (extent > kLimit) refuse(axis, " is ", extent, "; expected at most ", kLimit);
  return static_cast<int>(extent);
}

void require_same_place(const View& view, const View& reference) {
  if (view.place == reference.place) return;
  refuse(view.name, " is on ", view.place, "; expected the device of ", reference.name, ", ",
         reference.place);
}

Tensor empty(Dims sizes, Dtype dtype, Place place) {
  Shape strides(sizes.size(), 1);
  for (size_t axis = sizes.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(sizes[axis - 1], 1);
  }
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(static_cast<int64_t>(sizes.size()), sizes.data(), strides.data(),
                               static_cast<int32_t>(dtype), place.type, place.index,
                               &handle) != AOTI_TORCH_SUCCESS) {
    refuse("out of memory on ", place, " for a ", dtype, " tensor of shape ", sizes);
  }
  return Tensor(handle);
}

std::optional<int64_t> merged_stride(Dims sizes, Dims strides, int64_t if_single) {
  std::optional<int64_t> stride;
  int64_t inner = 1;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    if (sizes[axis] == 1) continue;
    if (!stride) stride = strides[axis];
    if (strides[axis] != *stride * inner) return std::nullopt;
    inner *= sizes[axis];
  }
  return stride.value_or(if_single);
}

bool has_dense_rows(const View& view) { return view.strides.back() == 1 || view.sizes.back() == 1; }

void copy_bits(const View& target, const View& source) {
  if (target.numel() == 0) return;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_copy_(integer_alias(target).get(), integer_alias(source).get(), 0));
}

void fill_bits(const View& target, uint32_t code) {
  if (target.numel() != 0) torch::stable::fill_(integer_alias(target), code);
}

View Copies::dense(const View& view) {
  if (merged_stride(view.sizes, view.strides, 1) == 1) return view;
  const View copy(view.name, tensors_.emplace_back(empty(view.sizes, view.dtype, view.place)));
  copy_bits(copy, view);
  return copy;
}

Matrix Copies::matrix(const View& view, int row_axes) {
  const int64_t rows = product(view.sizes.first(row_axes));
  const int64_t columns = product(view.sizes.subspan(row_axes));
  const auto row_stride =
      merged_stride(view.sizes.first(row_axes), view.strides.first(row_axes), columns);
  const auto column_stride =
      merged_stride(view.sizes.subspan(row_axes), view.strides.subspan(row_axes), 1);
  if (row_stride && column_stride) return {view.data, rows, columns, *row_stride, *column_stride};
  return {dense(view).data, rows, columns, columns, 1};
}

Matrix Copies::matrix(const View& view, int row_axes, std::initializer_list<int> order) {
  Shape sizes;
  Shape strides;
  for (const int axis : order) {
    sizes.push_back(view.sizes[axis]);
    strides.push_back(view.strides[axis]);
  }
  View permuted = view;
  permuted.sizes = sizes;
  permuted.strides = strides;
  return matrix(permuted, row_axes);
}

Matrix Copies::rows(const View& view) {
  return matrix(has_dense_rows(view) ? view : dense(view), view.rank() - 1);
}

}  // namespace torch_ck::ops
