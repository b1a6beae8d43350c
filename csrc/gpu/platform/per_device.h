// Facts about each device, found once.
#pragma once

#include <map>
#include <mutex>

namespace torch_ck::gpu {

// Keeps what kFind(device) returns. If that throws, the next call tries again.
template <auto kFind>
const auto& per_device(int device) {
  static std::mutex mutex;
  static std::map<int, decltype(kFind(0))> known;
  const std::scoped_lock lock(mutex);
  auto entry = known.find(device);
  if (entry == known.end()) entry = known.emplace(device, kFind(device)).first;
  return entry->second;
}

}  // namespace torch_ck::gpu
