// Checks every compiled kernel on one GPU against a float64 reference. Needs no PyTorch.
#include <exception>
#include <iostream>
#include <string>
#include <vector>

#include "gpu/tile/tile.h"
#include "selftest/device.h"
#include "selftest/selftest.h"

namespace torch_ck::gpu::selftest {
namespace {

constexpr const char* kUsage =
    "usage: selftest [--device INDEX] [--verbose] [TEXT]\n"
    "Runs the cases whose names contain TEXT, or all. --verbose names each before it runs.\n";

struct Options {
  int device = 0;
  bool verbose = false;
  std::string filter;
};

int run(const Options& options) {
  const std::string device_name = open_device(options.device);
  const DeviceInfo& device = device_info(options.device);
  int count = 0;
  int failures = 0;
  for (const auto& cases :
       {quantize_cases(device), mhc_cases(device), moe_cases(device), gemm_cases(device)}) {
    for (const Case& one : cases) {
      if (one.name.find(options.filter) == std::string::npos) continue;
      if (options.verbose) std::cout << one.name << '\n' << std::flush;
      ++count;
      const std::string fault = one.run();
      if (fault.empty()) continue;
      ++failures;
      std::cout << "FAILED " << one.name << "\n  " << fault << '\n' << std::flush;
    }
  }
  std::cout << device_name << ": " << count - failures << " of " << count << " cases passed\n";
  return count > 0 && failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace torch_ck::gpu::selftest

int main(int argc, char** argv) try {
  torch_ck::gpu::selftest::Options options;
  for (int i = 1; i < argc; ++i) {
    const std::string argument = argv[i];
    if (argument == "--device" && i + 1 < argc &&
        std::istringstream(argv[i + 1]) >> options.device) {
      ++i;
    } else if (argument == "--verbose") {
      options.verbose = true;
    } else if (argument.starts_with('-') || !options.filter.empty()) {
      std::cerr << torch_ck::gpu::selftest::kUsage;
      return argument == "--help" ? 0 : 2;
    } else {
      options.filter = argument;
    }
  }
  return torch_ck::gpu::selftest::run(options);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
