// What would run a problem, as `explain` reports it.
#pragma once

#include <string>

namespace torch_ck {

struct KernelChoice {
  std::string engine;
  std::string kernel;
  int split_k = 1;
};

}  // namespace torch_ck
