// What `torch-ck tune` and TORCH_CK_TUNING call, through ctypes.
#include "gpu/tuning.h"

#define CK_EXPORT extern "C" __attribute__((visibility("default")))

namespace tile = torch_ck::gpu::tile;

CK_EXPORT const char* torch_ck_tile_kernels() {
  static const std::string kernels = tile::describe_kernels();
  return kernels.c_str();
}

CK_EXPORT void torch_ck_set_winners(const char* card, const tile::Winner* winners, int count) {
  tile::set_winners(card, {winners, static_cast<size_t>(count)});
}

#ifdef USE_CUDA
// Only for a device on which an op has run, since device_info() may otherwise throw.
CK_EXPORT const char* torch_ck_card(int device) {
  thread_local std::string card;
  card = tile::card_of(torch_ck::gpu::device_info(device));
  return card.c_str();
}
#endif
