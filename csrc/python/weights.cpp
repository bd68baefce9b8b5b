#include <cstring>

#include "adapter.h"
#include "matrix.h"
#include "python/casters.h"

namespace shunter {

void bind_weights(nb::module_& module) {
  using namespace nb::literals;

  nb::enum_<Format> formats(module, "Format");
  for (int format = 0; format < kFormatCount; ++format) {
    formats.value(kLayouts[format].name, Format(format));
  }
  module.attr("FORMATS") = formats.attr("__members__");
  module.attr("PANEL_ROWS") = kPanelRows;
  module.def("packed_bytes", &Matrix::packed_bytes, "format"_a, "rows"_a, "columns"_a);

  nb::class_<Memory>(module, "Memory")
      .def(nb::init<size_t>(), "size"_a)
      .def(
          "view",
          [](Memory& memory) {
            return nb::ndarray<nb::numpy, uint8_t>(memory.data(), {memory.size()});
          },
          nb::rv_policy::reference_internal)
      .def("touch", [](Memory& memory) { std::memset(memory.data(), 1, memory.size()); });

  nb::class_<Codebook>(module, "Codebook")
      .def(nb::new_([](const Array<const uint8_t>& entries) {
             if (entries.size() != sizeof(Codebook)) throw std::invalid_argument("not a codebook");
             auto codebook = std::make_shared<Codebook>();
             std::memcpy(codebook.get(), entries.data(), sizeof(Codebook));
             return codebook;
           }),
           "entries"_a);

  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<Format, int, int, std::shared_ptr<Memory>, size_t,
                    std::shared_ptr<const Codebook>>(),
           "format"_a, "rows"_a, "columns"_a, "memory"_a, "offset"_a, "codebook"_a.none())
      .def_prop_ro("quantised", &Matrix::quantised)
      .def(
          "fill",
          [](Matrix& matrix, const Device& device, int first_row, Format source,
             const Array<const uint8_t>& data, float gain) {
            nb::gil_scoped_release unlocked;
            matrix.fill(device.kernels, first_row, source, {data.data(), data.size()}, gain);
          },
          "device"_a, "first_row"_a, "source"_a, "data"_a, "gain"_a);

  nb::class_<Mlp>(module, "Mlp")
      .def(nb::init<Matrix, Matrix, Matrix>())
      .def("__init__", [](Mlp* self, Matrix up, Matrix down) { new (self) Mlp{{}, up, down}; })
      .def_prop_ro("matrices", [](const Mlp& mlp) {
        return mlp.gate ? std::vector{*mlp.gate, mlp.up, mlp.down} : std::vector{mlp.up, mlp.down};
      });

  module.attr("SHRINK_RANKS") = kShrinkRanks;
  module.attr("SHRINK_COLUMNS") = kShrinkColumns;
  nb::class_<Lora>(module, "Lora")
      .def(nb::init<Format, int, int, int, float, std::shared_ptr<Memory>, size_t>(), "format"_a,
           "rank"_a, "rows"_a, "columns"_a, "scale"_a, "memory"_a, "offset"_a);
  nb::class_<Adapter>(module, "Adapter")
      .def(nb::init<const std::vector<std::pair<Matrix, Lora>>&, std::optional<Lora>,
                    std::optional<Lora>>(),
           "loras"_a, "embedding"_a.none(), "head"_a.none());
}

}  // namespace shunter
