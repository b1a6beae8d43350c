// A math warp's walk through the rings that the loading warps fill.
#pragma once

#include "gpu/hopper/mixed/pipeline.cuh"

namespace torch_ck::gpu::hopper::mixed {

// wgmma's rows g and g + 8 are the warp's channels 2g and 2g + 1, so that a thread's results lie
// side by side. For INT8 x INT8 the upper half of a warp has them the other way round, which
// spreads the rows of each ldmatrix over all banks.
CK_HOST_DEVICE constexpr bool has_channels_swapped(uint32_t pair) { return pair % 8 >= 4; }

// A page of groups, as one thread sees it.
struct PageView {
  uint32_t address;
  bool folded;

  // The entries of the thread's two rows.
  __device__ void read(Entry (&entries)[2], int group) const {
    const uint4 two = ld_shared_v4(address + group * sizeof(GroupPages::entries[0][0][0]));
    entries[0] = {two.x, two.y};
    entries[1] = {two.z, two.w};
  }
};

template <typename Shape>
class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Pipeline<Shape>& pipeline, int warp)
      : args_(args),
        pipeline_(pipeline),
        warp_(warp),
        tokens_(swizzled_rows().placed_at(shared_address(pipeline.tokens))) {
    int row = lane_index() / 4 * 2;
    int chunk = 0;
    if constexpr (Shape::kMath == Format::kInt8) {
      const int pair = lane_index() % 8;
      row = 2 * pair + (lane_index() / 8 % 2 ^ (has_channels_swapped(pair) ? 1 : 0));
      chunk = lane_index() / 16;
    }
    own_chunk_ = pinned(chunk_offset(args.preshuffled, Shape::kRowBytes, warp * 16 + row, chunk));
  }

  [[nodiscard]] __device__ int stage() const { return at_.stage; }
  __device__ void wait_for_stage() const { mbarrier_wait(&pipeline_.full[at_.stage], at_.phase); }
  [[nodiscard]] __device__ bool stage_is_full() const {
    return ptx::mbarrier_test_wait_parity(&pipeline_.full[at_.stage], at_.phase);
  }
  __device__ void advance() { at_.advance(); }

  // Every lane arrives, for its own reads of the weights.
  __device__ void release(int stage) const { ptx::mbarrier_arrive(&pipeline_.empty[stage]); }

  // A chunk of the thread's first or second row in the current stage.
  [[nodiscard]] __device__ uint32_t chunk_address(int row, int chunk) const {
    const uint32_t own = own_chunk_ + at_.stage * sizeof(pipeline_.weights[0]);
    return shared_address(pipeline_.weights) + (own ^ args_.chunk_offsets[row][chunk]);
  }

  // The tokens of a stage, for a batch that is counted from the start of a step.
  [[nodiscard]] __device__ OperandLayout tokens(int stage, int batch) const {
    const int place = stage * Shape::kStageBatches + batch % Shape::kStageBatches;
    return tokens_.advanced(place * Shape::kTokens * tokens_.row_offset);
  }

  // Calls `visit` with each page of the next `steps` steps, and the number of steps in it.
  template <typename Visit>
  __device__ void for_each_page(int steps, Visit visit) {
    GroupPages& pages = pipeline_.pages[warp_ / kGroupWarps];
    const int page_steps = kPageGroups >> args_.log2_step_groups;
    for (; steps > 0; steps -= page_steps, page_.advance()) {
      mbarrier_wait(&pages.full[page_.stage], page_.phase);
      const uint4& first = pages.entries[page_.stage][warp_ % kGroupWarps][0][lane_index() / 4];
      visit(PageView{shared_address(&first), uniform(pages.folded[page_.stage]) != 0},
            min(steps, page_steps));
      ptx::mbarrier_arrive(&pages.empty[page_.stage]);
    }
  }

  // Pages of token scales keep step with those of the weights.
  [[nodiscard]] __device__ Cursor<kPages> page() const { return page_; }

 private:
  const Arguments& args_;
  Pipeline<Shape>& pipeline_;
  int warp_;
  OperandLayout tokens_;
  uint32_t own_chunk_;  // the offset in a stage of this lane's first read
  typename Pipeline<Shape>::Position at_;
  Cursor<kPages> page_;
};

// Multiplies from zero, kPartTokens tokens at a time. `add` gets each part's product, and the index
// of the first sum that it belongs to.
template <typename Shape, int kPartTokens, int kWgmmas, typename Add>
__device__ void multiply_in_parts(const Arguments& args, Fragment (&fragments)[kWgmmas],
                                  OperandLayout tokens, Add add) {
  // If ptxas saw that each part starts afresh, it would hold all their products at once.
  const int hidden_zero = args.m >> 31;
  float product[kPartTokens / 2] = {};
  fence_registers(product);
#pragma unroll
  for (int first = 0; first < Shape::kTokens / 2; first += kPartTokens / 2) {
    const OperandLayout part = tokens.advanced(2 * first * tokens.row_offset);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kWgmmas; ++i) {
      wgmma<Shape::kMath>(product, fragments[i], part.descriptor(i), i | hidden_zero);
    }
    wgmma_commit_group();
    wgmma_wait_group<0>();
    fence_registers(product);
    add(first, product);
  }
}

// Calls `visit` with the weights' format as a compile-time constant.
template <typename Shape, typename Visit>
__device__ void with_weight_format(const Arguments& args, Visit visit) {
  constexpr Format kInteger = Shape::kWeightBits == 4 ? Format::kInt4 : Format::kInt8;
  constexpr Format kFloat = Shape::kWeightBits == 4 ? Format::kFp4 : Format::kE4M3;
  if (args.weight_format == kInteger) {
    visit(std::integral_constant<Format, kInteger>{});
  } else {
    visit(std::integral_constant<Format, kFloat>{});
  }
}

}  // namespace torch_ck::gpu::hopper::mixed
