// The extension module, and the device.
#include <chrono>

#include "kernels/dispatch.h"
#include "python/casters.h"

namespace shunter {

namespace {

using namespace nb::literals;

std::shared_ptr<Device> open_device(const std::string& instruction_set, int threads) {
  if (threads < 1) throw std::invalid_argument("a device needs at least one thread");
  for (const Kernels* kernels : supported_kernels()) {
    if (kernels->name == instruction_set) return std::make_shared<Device>(*kernels, threads);
  }
  throw std::invalid_argument("this processor cannot run " + instruction_set);
}

// Work per second, with every thread running `probe(task)`, which returns the work that it did.
template <class Probe>
double rate(Device& device, int tasks, const Probe& probe) {
  nb::gil_scoped_release unlocked;
  std::vector<double> work(tasks);
  const auto start = std::chrono::steady_clock::now();
  device.pool.run(tasks, [&](int task, int) { work[task] = probe(task); });
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  double total = 0;
  for (double each : work) total += each;
  return total / seconds.count();
}

void bind_device(nb::module_& module) {
  constexpr int kTasksPerThread = 32, kRounds = 100000;
  constexpr size_t kTaskBytes = 1 << 20;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  module.def("limit_threads", &ThreadPool::limit, "threads"_a);
  nb::class_<Device>(module, "Device")
      .def(nb::new_(&open_device), "instruction_set"_a, "threads"_a)
      .def(
          "read_rate",
          [](Device& device, const Memory& memory) {
            return rate(device, memory.size() / kTaskBytes, [&](int task) {
              device.kernels.probe_memory(memory.data() + task * kTaskBytes, kTaskBytes);
              return kTaskBytes;
            });
          },
          "memory"_a)
      .def("int8_rate",
           [](Device& device) {
             return rate(device, kTasksPerThread * device.pool.size(),
                         [&](int) { return device.kernels.probe_int8(kRounds); });
           })
      .def("float_rate", [](Device& device) {
        return rate(device, kTasksPerThread * device.pool.size(),
                    [&](int) { return device.kernels.probe_float(2 * kRounds); });
      });
}

}  // namespace

}  // namespace shunter

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A model that is still loaded at exit is not a leak.
  shunter::bind_device(module);
  shunter::bind_weights(module);
  shunter::bind_ops(module);
  shunter::bind_streaming(module);
  shunter::bind_program(module);
}
