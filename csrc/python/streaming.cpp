#include "ops/lookahead.h"
#include "python/casters.h"

namespace shunter {

namespace {

nb::bytes read_extent(const streaming::Extent& extent) {
  thread_local Scratch scratch;
  streaming::Read read{extent, scratch.get<uint8_t>(extent.room())};
  {
    nb::gil_scoped_release unlocked;
    read.state = read_alone(read);
  }
  if (read.state == streaming::Read::DONE) return nb::bytes(read.data(), extent.size);
  PyErr_SetString(PyExc_OSError, read.failure().c_str());
  throw nb::python_error();
}

}  // namespace

void bind_streaming(nb::module_& module) {
  using namespace streaming;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::enum_<ScaleType>(module, "ScaleType")
      .value("F32", ScaleType::F32)
      .value("F16", ScaleType::F16)
      .value("BF16", ScaleType::BF16)
      .value("F8_E8M0", ScaleType::F8_E8M0);
  nb::class_<Extent>(module, "Extent")
      .def(nb::init<int, uint64_t, uint64_t>())
      .def("read", read_extent);
  module.attr("READ_ALIGNMENT") = kAlignment;
  nb::class_<StoredScales>(module, "StoredScales")
      .def(nb::init<Extent, ScaleType, int, int, int>());
  nb::class_<StoredMatrix>(module, "StoredMatrix")
      .def(nb::init<Format, float, Extent, bool, int, int, std::optional<StoredScales>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<ExpertCache::StoredLayer>(module, "StoredLayer")
      .def(nb::init<std::vector<int>, std::vector<StoredExpert>>());
  nb::class_<SlotPool>(module, "SlotPool")
      .def(nb::init<std::shared_ptr<Memory>, std::vector<Mlp>, size_t, int, int>());

  nb::class_<ExpertCache>(module, "ExpertCache")
      .def(nb::init<std::vector<std::shared_ptr<SlotPool>>, std::vector<ExpertCache::StoredLayer>,
                    int, int>())
      .def(
          "warm",
          [](ExpertCache& cache, const Device& device) { return cache.warm(device.kernels); },
          Unlocked())
      .def("abandon", &ExpertCache::abandon, Unlocked())
      .def("limit", &ExpertCache::limit, Unlocked())
      .def("take_failures", &ExpertCache::take_failures, Unlocked())
      .def("close", &ExpertCache::close, Unlocked())
      .def("counters", [](const ExpertCache& cache) {
        const ExpertCache::Counters& counters = cache.counters();
        return std::map<std::string, double>{
            {"expert_cache_hits", counters.hits},
            {"expert_cache_misses", counters.misses},
            {"expert_cache_bytes", counters.bytes},
            {"expert_cache_capacity_bytes", counters.capacity_bytes},
            {"expert_read_bytes", counters.needed_bytes + counters.wasted_bytes},
            {"expert_wasted_read_bytes", counters.wasted_bytes},
            {"expert_reads_ahead", counters.reads_ahead},
            {"expert_read_errors", counters.errors},
            {"expert_stall_seconds", counters.stall_nanoseconds / 1e9}};
      });

  nb::class_<ops::Lookahead>(module, "Lookahead")
      .def(
          nb::new_([](std::shared_ptr<ExpertCache> cache, int layer, int top_k, bool outputs_only) {
            return std::make_shared<ops::Lookahead>(std::move(cache), layer, top_k, outputs_only);
          }))
      .def("foresee", &ops::Lookahead::foresee)
      .def("guess", &ops::Lookahead::guess)
      .def("request", &ops::Lookahead::request);
  module.def("streamed_experts", ops::streamed_experts);
}

}  // namespace shunter
