// The main loop for FP8 tokens. 4-bit weights become e4m3 by table. FP8 tensor cores truncate as
// they add, so each batch is summed from zero, then scaled and added in fp32.
#pragma once

#include "gpu/hopper/mixed/consumer.cuh"

namespace torch_ck::gpu::hopper::mixed {

// The e4m3 codes of the four nibbles in the low half of `codes`. A permute picks among eight bytes,
// so the top bits go another way: they are made the top bits of bytes.
__device__ inline uint32_t int4_to_e4m3(uint32_t codes) {
  const uint32_t negative = prmt(0xCACCCED0, 0xB8C0C4C8, codes & 0x7777);
  const uint32_t positive = prmt(0x44403800, 0x4E4C4A48, codes & 0x7777);
  const uint32_t is_positive = prmt(codes << 4, codes, 0xD9C8);
  return (positive & is_positive) | (negative & ~is_positive);
}

__device__ inline uint32_t fp4_to_e4m3(uint32_t codes, uint2 magnitudes) {
  return prmt(magnitudes.x, magnitudes.y, codes & 0x7777) |
         (prmt(codes << 4, codes, 0x5140) & 0x80808080);
}

// FP4's magnitudes in e4m3, times 2^(raise - kUnitRaise); or zeros, with `raise` 0, if not
// `wanted`.
__device__ inline uint2 fp4_magnitudes(uint32_t raise, bool wanted) {
  return {raise * 0x08080800 + (wanted ? 0x14100800 : 0),
          raise * 0x08080808 + (wanted ? 0x24201C18 : 0)};
}

// A folded page has the ratios of a batch's four MXFP4 scales in its tables. Any other takes four
// passes over each batch, with one group in each and zeros for the rest.
template <Format kWeights, typename Shape>
__device__ void convert_batch(Fragment (&fragments)[kBatchWgmmas], float (&scales)[2],
                              const Consumer<Shape>& consumer, PageView page, int batch, int pass) {
  // Of each 16 weights, a lane needs the four from 4 (lane % 4) on.
  const uint32_t selector = lane_index() % 4 * 0x22 + 0x10;
  const bool folded = kWeights == Format::kInt4 || page.folded;
  Entry entries[2];
  page.read(entries, batch);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Entry entry = entries[row];
    const uint32_t raises = folded ? entry.y : kUnitRaise << 8 * pass;
    scales[row] =
        folded ? __uint_as_float(entry.x) : decode(Format::kE8M0, entry.y >> 8 * pass & 0xFF);
#pragma unroll
    for (int i = 0; i < kBatchWgmmas; ++i) {
      const int chunk = batch % Shape::kStageBatches * kBatchWgmmas + i;
      const uint4 words = ld_shared_v4(consumer.chunk_address(row, chunk));
      const uint2 magnitudes = fp4_magnitudes(prmt(raises, 0, 0x4440 + i), folded || i == pass);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t codes =
            half == 0 ? prmt(words.x, words.y, selector) : prmt(words.z, words.w, selector);
        fragments[i].words[2 * half + row] =
            kWeights == Format::kInt4 ? int4_to_e4m3(codes) : fp4_to_e4m3(codes, magnitudes);
      }
    }
  }
}

// `token_scales` is the batch's row of them, or null if they wait for the end.
template <typename Shape, typename Sums>
__device__ void add_batch(const Arguments& args, Fragment (&fragments)[kBatchWgmmas],
                          OperandLayout tokens, const float (&scales)[2], const float* token_scales,
                          Sums& sums) {
  constexpr int kPartTokens = lesser(Shape::kTokens, Shape::kBlocksPerSm == 1 ? 64 : 32);
  const auto add = [&](int first, const auto& product) {
    if (token_scales == nullptr) {
#pragma unroll
      for (int i = 0; i < kPartTokens / 2; ++i) sums[first + i] += product[i] * scales[i / 2 % 2];
      return;
    }
#pragma unroll
    for (int i = 0; i < kPartTokens / 2; i += 4) {
      const float2 two =
          reinterpret_cast<const float2*>(token_scales)[first + i + lane_index() % 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[first + i + j] += product[i + j] * (scales[j / 2] * (j % 2 == 0 ? two.x : two.y));
      }
    }
  };
  multiply_in_parts<Shape, kPartTokens>(args, fragments, tokens, add);
}

template <typename Shape, typename Sums>
__device__ void multiply_fp8(const Arguments& args, Consumer<Shape>& consumer,
                             TokenPages<Shape::kTokens>& token_pages, Sums& sums, int steps) {
  const bool has_token_groups = args.token_group_scale.present();
  consumer.for_each_page(steps, [&](PageView page, int page_steps) {
    const Cursor<kPages> at = consumer.page();
    if (has_token_groups) mbarrier_wait(&token_pages.full[at.stage], at.phase);
#pragma unroll 1
    for (int batch = 0; batch < page_steps * kStepBatches; ++batch) {
      if (batch % Shape::kStageBatches == 0) consumer.wait_for_stage();
      int pass = 0;
#pragma unroll 1
      do {
        Fragment fragments[kBatchWgmmas];
        float scales[2];
        with_weight_format<Shape>(args, [&](auto format) {
          convert_batch<decltype(format)::value>(fragments, scales, consumer, page, batch, pass);
        });
        add_batch<Shape>(args, fragments, consumer.tokens(consumer.stage(), batch), scales,
                         has_token_groups ? token_pages.scales[at.stage][batch] : nullptr, sums);
      } while (!page.folded && ++pass < kBatchWgmmas);
      if (batch % Shape::kStageBatches == Shape::kStageBatches - 1) {
        consumer.release(consumer.stage());
        consumer.advance();
      }
    }
    if (has_token_groups) ptx::mbarrier_arrive(&token_pages.empty[at.stage]);
  });
}

}  // namespace torch_ck::gpu::hopper::mixed
