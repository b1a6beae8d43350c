// Prints, as CSV, the GEMM kernels that each AMD family must have.
#include <iostream>
#include <utility>

#include "gpu/tile/plan.h"

int main() {
  using namespace torch_ck;
  using namespace gpu;
  using namespace tile;
  constexpr std::pair<const char*, Architecture> kFamilies[] = {
      {"gfx90a", Architecture::kGfx90a}, {"gfx942", Architecture::kGfx942},
      {"gfx950", Architecture::kGfx950}, {"gfx11", Architecture::kGfx11},
      {"gfx120", Architecture::kGfx12},  {"gfx1250", Architecture::kGfx1250}};
  constexpr const char* kMaths[] = {"fp8", "bf8", "int8", "fp4", "bf16", "f16"};
  std::cout << "family,name,recipe,tile,math,stage_bytes,m,stages\n";
  for (const auto& [family, architecture] : kFamilies) {
    for (const TileKernel kernel : compiled_kernels(architecture)) {
      const RecipeTraits traits = traits_of(kernel.recipe);
      const TileShape shape = shape_of(architecture, kernel);
      const int bits = shape.m * traits.activation_bits + shape.n() * traits.weight_bits;
      std::cout << family << ',' << name_of(kernel) << ',' << static_cast<int>(kernel.recipe) << ','
                << static_cast<int>(kernel.tile) << ',' << kMaths[static_cast<int>(traits.math)]
                << ',' << shape.k() * bits / 8 << ',' << shape.m << ',' << shape.stages << '\n';
    }
  }
}
