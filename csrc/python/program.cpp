#include "program.h"

#include "python/casters.h"

namespace shunter {

namespace {

using namespace nb::literals;

// Borrows the memory of arrays of 4-byte items for the length of a call.
class Borrowed {
 public:
  ~Borrowed() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  template <class T>
  std::span<T> span(nb::handle array) {
    Py_buffer view;
    const int flags = PyBUF_C_CONTIGUOUS | (std::is_const_v<T> ? 0 : PyBUF_WRITABLE);
    if (PyObject_GetBuffer(array.ptr(), &view, flags) != 0) throw nb::python_error();
    views_.push_back(view);
    if (view.itemsize != sizeof(T)) throw nb::type_error("expected an array of 32-bit items");
    return {static_cast<T*>(view.buf), view.len / sizeof(T)};
  }

 private:
  std::vector<Py_buffer> views_;
};

// The fields of `SegmentFields` in _native.pyi.
Segment read_segment(nb::tuple fields, Borrowed& borrowed) {
  if (fields.size() != 10) throw nb::type_error("a segment has ten fields");
  const auto integer = [&](int index) { return nb::cast<int>(fields[index]); };
  Segment segment;
  segment.tokens = borrowed.span<const int32_t>(fields[0]);
  segment.blocks = borrowed.span<const int32_t>(fields[1]);
  segment.start = integer(2);
  segment.count = integer(3);
  segment.outputs = integer(4);
  segment.origin = integer(5);
  segment.slot = integer(6);
  for (nb::handle part : fields[7]) {
    segment.embeddings.push_back({nb::cast<int>(part[0]), borrowed.span<const float>(part[1])});
  }
  if (nb::isinstance<Draw>(fields[8])) {
    segment.draw = nb::cast<const Draw*>(fields[8]);
  } else {
    segment.readout = borrowed.span<float>(fields[8]);
  }
  segment.reads_logits = nb::cast<bool>(fields[9]);
  return segment;
}

// Returns the token of every output row, and the index and fault of each segment that failed.
nb::tuple run(Program& program, nb::list described, nb::object get_masks) {
  Borrowed borrowed;
  std::vector<Segment> segments;
  segments.reserve(described.size());
  for (nb::handle fields : described) {
    segments.push_back(read_segment(nb::cast<nb::tuple>(fields), borrowed));
  }
  const std::function<void()> read_masks = [&] {
    nb::gil_scoped_acquire locked;
    for (auto [index, mask] : nb::cast<nb::dict>(get_masks())) {
      segments.at(nb::cast<int>(index)).mask = borrowed.span<const uint32_t>(mask);
    }
  };
  {
    const bool masked = !get_masks.is_none();
    nb::gil_scoped_release unlocked;
    program.run(segments, masked ? read_masks : nullptr);
  }
  nb::list tokens, failed;
  for (const Choice& choice : program.choices()) tokens.append(choice.token);
  for (size_t index = 0; index < segments.size(); ++index) {
    if (const auto fault = segments[index].fault) failed.append(nb::make_tuple(index, *fault));
  }
  return nb::make_tuple(tokens, failed);
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::enum_<Fault>(module, "Fault")
      .value("UNREADABLE_EXPERT", Fault::UNREADABLE_EXPERT)
      .value("NOT_FINITE", Fault::NOT_FINITE);

  nb::class_<Draw>(module, "Draw")
      .def(nb::init<double, int, double, double, double, double, double, double,
                    std::vector<std::pair<int, float>>, int, uint64_t, int, std::vector<int>,
                    int>());

  nb::class_<Head>(module, "Head").def(nb::init<Matrix, bool>(), "weight"_a, "refined"_a);

  nb::class_<Program>(module, "Program")
      .def(
          "__init__",
          [](Program* self, std::shared_ptr<Device> device, std::vector<ops::Op> ops,
             std::optional<Head> head, Value hidden, int value_floats, int input_width,
             int vocabulary, int context, int route_stride, bool paged) {
            new (self) Program(
                std::move(device), std::move(ops), std::move(head),
                {hidden, value_floats, input_width, vocabulary, context, route_stride, paged});
          },
          "device"_a, "ops"_a, "head"_a.none(), "hidden"_a, "value_floats"_a, "input_width"_a,
          "vocabulary"_a, "context"_a, "route_stride"_a, "paged"_a)
      .def("reserve", &Program::reserve)
      .def("copy_slot", &Program::copy_slot, nb::call_guard<nb::gil_scoped_release>())
      .def("run", run, "segments"_a, "get_masks"_a.none())
      .def("logprobs",
           [](const Program& program, size_t output) {
             if (output >= program.choices().size()) throw nb::index_error();
             const Choice& choice = program.choices()[output];
             return std::pair(choice.logprob, choice.top);
           })
      .def("routes",
           [](const Program& program) {
             return nb::bytes(program.routes().data(), program.routes().size_bytes());
           })
      .def("profile", &Program::profile)
      .def("seconds", &Program::seconds);
}

}  // namespace shunter
