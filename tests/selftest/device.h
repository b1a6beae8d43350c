// Device memory. The HIP and CUDA runtimes and the simulator each supply the functions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace torch_ck::gpu::selftest {

// Makes the device current and returns its name.
std::string open_device(int index);

void* allocate(size_t bytes);
void release(void* address) noexcept;
// Either way between host and device, after all kernels have finished.
void copy(void* to, const void* from, size_t bytes);

using Bytes = std::vector<uint8_t>;

// NaN in every scale and result format but the FNUZ ones.
inline constexpr uint8_t kJunk = 0xFF;

// An allocation that ends with its last byte, so that a sanitizer sees any overrun. `offset` bytes
// before it spoil its alignment.
class Buffer {
 public:
  explicit Buffer(const Bytes& contents, size_t offset = 0)
      : size_(contents.size()), offset_(offset) {
    if (size_ == 0) return;
    base_ = static_cast<uint8_t*>(allocate(offset + size_));
    copy(data(), contents.data(), size_);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { release(base_); }

  // Null when empty.
  [[nodiscard]] uint8_t* data() const { return base_ == nullptr ? nullptr : base_ + offset_; }

  [[nodiscard]] Bytes download() const {
    Bytes contents(size_);
    if (size_ != 0) copy(contents.data(), data(), size_);
    return contents;
  }

 private:
  uint8_t* base_ = nullptr;
  size_t size_;
  size_t offset_;
};

}  // namespace torch_ck::gpu::selftest
