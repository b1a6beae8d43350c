// Left to itself, the HIP runtime loads a library's code for all devices at once. It stops at the
// first that the code does not cover, such as an integrated GPU, and then crashes on the others.
// So this file takes the compiler's registrations in its place, and loads modules as they are used.
#include "gpu/platform/amd/modules.h"

#include <map>
#include <mutex>
#include <utility>

#include "gpu/platform/amd/check.h"

namespace torch_ck::gpu {
namespace {

// What the compiler emits for each source file.
struct FatBinary {
  unsigned magic;
  unsigned version;
  const void* code;
};

struct Symbol {
  const void* code;
  const char* name;
};

// Complete once the library has loaded.
std::map<const void*, Symbol>& symbols() {
  static std::map<const void*, Symbol> all;
  return all;
}

}  // namespace

hipFunction_t loaded_kernel(const void* kernel) {
  int device = 0;
  check(hipGetDevice(&device), "find the current GPU");

  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, hipModule_t> modules;
  static std::map<std::pair<const void*, int>, hipFunction_t> functions;
  const std::scoped_lock lock(mutex);
  hipFunction_t& function = functions[{kernel, device}];
  if (function != nullptr) return function;

  const Symbol& symbol = symbols().at(kernel);
  hipModule_t& module = modules[{symbol.code, device}];
  if (module == nullptr) {
    hipModule_t loaded = nullptr;
    check(hipModuleLoadData(&loaded, symbol.code), "load the kernels");
    module = loaded;
  }
  check(hipModuleGetFunction(&function, module, symbol.name), "find a kernel");
  return function;
}

// These are hidden, so other libraries still reach the runtime's.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const void* __hipRegisterFatBinary(const FatBinary* binary) { return binary->code; }

extern "C" void __hipRegisterFunction(const void* code, const void* kernel, const char* name) {
  symbols()[kernel] = {code, name};
}

extern "C" void __hipRegisterVar() {}

extern "C" void __hipUnregisterFatBinary() {}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace torch_ck::gpu
