// The simulated GPU as the tile engine and the self-test see it. Its memory is the host's heap.
#include "selftest/device.h"

#include <cstring>
#include <new>

#include "gpu/platform/device.h"

namespace torch_ck::gpu {
namespace {

constexpr std::align_val_t kAlignment{256};

}  // namespace

const DeviceInfo& device_info(int /*device*/) {
  constexpr Architecture kOwn = Architecture::SIMULATED_ARCHITECTURE;
  static constexpr DeviceInfo kDevice = {
      .architecture = kOwn, .processors = 6, .dies = kOwn == Architecture::kGfx942 ? 6 : 8};
  return kDevice;
}

std::string selftest::open_device(int /*index*/) { return "simulated " SIMULATED_TARGET; }

void* selftest::allocate(size_t bytes) { return operator new(bytes, kAlignment); }

void selftest::release(void* address) noexcept { operator delete(address, kAlignment); }

void selftest::copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

}  // namespace torch_ck::gpu
