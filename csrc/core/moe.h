// A validated quant_moe call. A *pair* is one token and one of its choices of an expert.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/grouped.h"
#include "core/quantize.h"

namespace torch_ck {

// Routing counts the experts' pairs in a GPU's shared memory.
inline constexpr int kMostExperts = 4096;
inline constexpr int kMostChoices = 1024;
inline constexpr int kNoExpert = -1;

// A dense array of int32 or int64.
struct Indices {
  const void* data = nullptr;
  bool wide = false;

  [[nodiscard]] CK_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// The arrays are dense, [tokens, choices].
struct Routing {
  int tokens = 0;   // at least 1
  int choices = 0;  // likewise
  int experts = 0;  // likewise
  Indices ids;
  Indices map;  // from ids to experts; null if they are the same
  int map_size = 0;
  const void* weights = nullptr;
  Format weight_format = Format::kFloat32;
  bool weights_are_double = false;
  bool weights_on_input = false;

  [[nodiscard]] CK_HOST_DEVICE int pairs() const { return tokens * choices; }

  [[nodiscard]] CK_HOST_DEVICE int expert_of(int pair) const { return expert_for(ids[pair]); }
  [[nodiscard]] CK_HOST_DEVICE int expert_for(int64_t id) const {
    if (map.data != nullptr) id = id >= 0 && id < map_size ? map[id] : kNoExpert;
    return id >= 0 && id < experts ? static_cast<int>(id) : kNoExpert;
  }

  [[nodiscard]] CK_HOST_DEVICE float weight_of(int pair) const {
    if (weights_are_double) return static_cast<float>(static_cast<const double*>(weights)[pair]);
    return decode(weight_format, load_code(weights, weight_format, pair));
  }
  [[nodiscard]] CK_HOST_DEVICE float input_weight(int pair) const {
    return weights_on_input ? weight_of(pair) : 1.0F;
  }
  [[nodiscard]] CK_HOST_DEVICE float output_weight(int pair) const {
    return weights_on_input ? 1.0F : weight_of(pair);
  }
};

// How rows of fp32 values become a product's input: rounded to 16 bits, or quantized.
struct InputFormat {
  Format format = Format::kBFloat16;
  Format scale_format = Format::kFloat32;
  uint8_t k_shift = kWholeAxis;
  const float* static_scales = nullptr;  // one for each row, by its expert
  int64_t static_stride = 0;

  [[nodiscard]] CK_HOST_DEVICE bool is_quantized() const { return bits_of(format) <= 8; }
  [[nodiscard]] CK_HOST_DEVICE int groups(int k) const { return ((k - 1) >> k_shift) + 1; }

  [[nodiscard]] CK_HOST_DEVICE QuantizeProblem as_quantize() const {
    return {.format = format, .given_scale = static_scales, .scale_format = scale_format};
  }

  [[nodiscard]] CK_HOST_DEVICE bool needs_whole_row() const {
    return is_quantized() && k_shift == kWholeAxis && as_quantize().needs_largest();
  }

  // For a group whose greatest magnitude_bits() are `largest`.
  [[nodiscard]] CK_HOST_DEVICE uint32_t scale_code(int expert, uint32_t largest) const {
    return as_quantize().scale_code(expert * static_stride, largest);
  }
};

// A product's input in scratch memory, with its scales if it is quantized.
struct InputRows {
  uint8_t* data = nullptr;
  int rows = 0;
  int64_t stride = 0;  // in bytes
  uint8_t* scales = nullptr;
  Format scale_format = Format::kFloat32;  // the input's, or float32
  int64_t scale_row_stride = 0;
  int64_t scale_group_stride = 1;
};

// What the first product's epilogue makes of its sums, and where that goes.
struct NextInput {
  int channels = 0;  // zero if the sums are stored as they are
  int up_rows = 0;   // from a gate's row to its up's, if the weights have halves
  Activation activation;
  InputFormat format;  // float32 leaves the quantization to a kernel of its own
  InputRows rows;
};

struct MoeProduct {
  GroupedProblem weights;  // with n and k, but no rows, offsets or output
  InputFormat input;

  [[nodiscard]] CK_HOST_DEVICE int n() const { return weights.first.n; }
  [[nodiscard]] CK_HOST_DEVICE int k() const { return weights.first.k; }

  // In scratch memory, rows have room for whole K blocks.
  [[nodiscard]] int64_t row_stride() const {
    return round_up<int64_t>(k(), 128) * bits_of(input.format) / 8;
  }
  [[nodiscard]] int64_t row_scale_bytes() const {
    return input.is_quantized() ? int64_t{input.groups(k())} * bits_of(input.scale_format) / 8 : 0;
  }
  [[nodiscard]] InputRows rows_at(uint8_t* data, uint8_t* scales, int rows) const {
    return {data, rows, row_stride(), scales, input.scale_format, input.groups(k())};
  }

  // The grouped GEMM of `m` rows that are sorted by expert.
  [[nodiscard]] GroupedProblem on(const InputRows& rows, int m, const int32_t* offsets,
                                  Output out) const {
    GroupedProblem problem = weights;
    problem.offsets = offsets;
    problem.first.m = m;
    problem.first.a = plain_operand(rows.data, input.format, rows.rows, rows.stride);
    problem.first.out = out;
    if (input.is_quantized()) {
      problem.first.a_scale = {.data = rows.scales,
                               .row_stride = rows.scale_row_stride,
                               .k_stride = rows.scale_group_stride,
                               .format = rows.scale_format,
                               .row_shift = 0,
                               .k_shift = input.k_shift};
    }
    return problem;
  }
};

// result[t] = sum over j of weight[t, j] second[e](activation(first[e](x[t]))), e = expert[t, j]
struct MoeProblem {
  const uint8_t* x = nullptr;
  int64_t x_stride = 0;  // in bytes
  Format x_format = Format::kBFloat16;
  Routing routing;
  MoeProduct first;
  Activation activation;
  MoeProduct second;
  Output result;

  [[nodiscard]] CK_HOST_DEVICE int hidden() const { return first.k(); }
  [[nodiscard]] CK_HOST_DEVICE int channels() const { return second.k(); }
  [[nodiscard]] bool batch_invariant() const { return first.weights.first.batch_invariant; }

  // Whether all of a token's pairs meet the first product with the same row.
  [[nodiscard]] bool pairs_share_input() const {
    return first.input.static_stride == 0 && !routing.weights_on_input;
  }

  [[nodiscard]] bool reads_x() const { return pairs_share_input() && !first.input.is_quantized(); }

  // Calls `run` with the problems of equal runs of tokens, each with at most `bytes` of scratch
  // memory if a token takes `token_bytes`.
  template <typename Run>
  void in_chunks(int64_t bytes, int64_t token_bytes, Run run) const {
    const int64_t tokens = routing.tokens;
    const int64_t size =
        ceil_div(tokens, ceil_div(tokens, greater<int64_t>(bytes / token_bytes, 1)));
    const auto after = [](auto* data, int64_t offset) {
      return static_cast<const uint8_t*>(data) + offset;
    };
    for (int64_t token = 0; token < tokens; token += size) {
      const int64_t pair = token * routing.choices;
      const int weight_bytes = routing.weights_are_double ? 8 : bits_of(routing.weight_format) / 8;
      MoeProblem chunk = *this;
      chunk.routing.tokens = static_cast<int>(lesser(size, tokens - token));
      chunk.x += token * x_stride;
      chunk.routing.ids.data = after(routing.ids.data, pair * (routing.ids.wide ? 8 : 4));
      chunk.routing.weights = after(routing.weights, pair * weight_bytes);
      chunk.result.data = static_cast<uint8_t*>(result.data) +
                          token * result.row_stride * (bits_of(result.format) / 8);
      run(chunk);
    }
  }
};

}  // namespace torch_ck
