#include "program.h"

#include <climits>

#include "adapter.h"
#include "ops/tape.h"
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

// Python's integers have no bound. As a count of tokens, the largest int means as much as any more.
template <class T>
T read_option(nb::handle value) {
  if constexpr (std::is_same_v<T, int>) {
    if (value > nb::int_(INT_MAX)) return INT_MAX;
  }
  return nb::cast<T>(value);
}

// An option that is missing, or that the sampler does not know, is an error.
Sampling read_sampling(nb::dict options) {
  Sampling sampling{};
  nb::set unknown(options);
  sampling.for_each_option([&]<class T>(const char* name, T& option) {
    option = read_option<T>(options[name]);
    unknown.discard(name);
  });
  if (!unknown.empty()) {
    throw nb::type_error(nb::str("the native sampler has no option {}").format(unknown).c_str());
  }
  return sampling;
}

// The fields of `SegmentFields` in _native.pyi.
Segment read_segment(nb::tuple fields, Borrowed& borrowed) {
  if (fields.size() != 17) throw nb::type_error("a segment has seventeen fields");
  const auto integer = [&](int index) { return nb::cast<int>(fields[index]); };
  Segment segment;
  segment.tokens = borrowed.span<const int32_t>(fields[0]);
  segment.blocks = borrowed.span<const int32_t>(fields[1]);
  segment.window_blocks = borrowed.span<const int32_t>(fields[2]);
  segment.start = integer(3);
  segment.count = integer(4);
  segment.outputs = integer(5);
  segment.origin = integer(6);
  segment.slot = integer(7);
  for (nb::handle part : fields[8]) {
    segment.embeddings.push_back({nb::cast<int>(part[0]), borrowed.span<const float>(part[1])});
  }
  if (nb::isinstance<SamplingMetadata>(fields[9])) {
    segment.metadata = nb::cast<const SamplingMetadata*>(fields[9]);
  } else {
    segment.readout = borrowed.span<float>(fields[9]);
  }
  segment.reads_logits = nb::cast<bool>(fields[10]);
  for (nb::handle rows : fields[11]) segment.lookups.push_back(borrowed.span<const float>(rows));
  if (!fields[12].is_none()) {
    const auto places = borrowed.span<const int32_t>(fields[12]);
    segment.places = {reinterpret_cast<const Place*>(places.data()),
                      places.size_bytes() / sizeof(Place)};
  }
  segment.tentative = nb::cast<bool>(fields[13]);
  for (nb::handle snapshot : fields[14]) {
    segment.snapshots.push_back({nb::cast<int>(snapshot[0]), nb::cast<int>(snapshot[1])});
  }
  if (!fields[15].is_none()) segment.cancelled = borrowed.span<const int32_t>(fields[15]).data();
  if (!fields[16].is_none()) segment.adapter = nb::cast<const Adapter*>(fields[16]);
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
  for (const SampledToken& sampled : program.sampled()) tokens.append(sampled.token);
  for (size_t index = 0; index < segments.size(); ++index) {
    if (const auto fault = segments[index].fault) failed.append(nb::make_tuple(index, *fault));
  }
  return nb::make_tuple(tokens, failed);
}

nb::tuple sample(Program& program, const SamplingMetadata& metadata, nb::handle tokens,
                 nb::handle mask, nb::handle logits) {
  Borrowed borrowed;
  const SampledToken sampled =
      program.sample(metadata, borrowed.span<const int32_t>(tokens),
                     borrowed.span<const uint32_t>(mask), borrowed.span<const float>(logits));
  return nb::make_tuple(sampled.token, std::pair(sampled.logprob, sampled.top));
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::enum_<Fault>(module, "Fault")
      .value("UNREADABLE_EXPERT", Fault::UNREADABLE_EXPERT)
      .value("NOT_FINITE", Fault::NOT_FINITE)
      .value("CANCELLED", Fault::CANCELLED);

  nb::enum_<StateKind>(module, "StateKind")
      .value("FULL", StateKind::FULL)
      .value("WINDOWED", StateKind::WINDOWED)
      .value("RECURRENT", StateKind::RECURRENT);

  nb::class_<SamplingMetadata>(module, "SamplingMetadata")
      .def("__init__", [](SamplingMetadata* self, nb::dict options, uint64_t key, int prompt_length,
                          std::vector<int> banned, int banned_until) {
        new (self) SamplingMetadata{read_sampling(options), key, prompt_length, std::move(banned),
                                    banned_until};
      });

  nb::class_<Head>(module, "Head")
      .def(nb::init<Matrix, bool, float>(), "weight"_a, "refined"_a, "softcap"_a);

  nb::class_<ops::Tape>(module, "Tape")
      .def(nb::init<std::vector<Value>>())
      .def("record", &ops::Tape::record, "always"_a)
      .def("play", &ops::Tape::play)
      .def("rows", [](const ops::Tape& tape) {
        return nb::bytes(tape.rows().data(), tape.rows().size_bytes());
      });

  nb::class_<Program>(module, "Program")
      .def(
          "__init__",
          [](Program* self, std::shared_ptr<Device> device, std::vector<ops::Op> ops,
             std::optional<Head> head, Value hidden, int value_floats, int input_width,
             int vocabulary, int context, int route_stride) {
            new (self)
                Program(std::move(device), std::move(ops), std::move(head),
                        {hidden, value_floats, input_width, vocabulary, context, route_stride});
          },
          "device"_a, "ops"_a, "head"_a.none(), "hidden"_a, "value_floats"_a, "input_width"_a,
          "vocabulary"_a, "context"_a, "route_stride"_a)
      .def("reserve", [](Program& program, StateKind kind, int count,
                         size_t bytes) { program.state(kind) = StatePool(count, bytes); })
      .def("share_state", &Program::share_state)
      .def("read_state",
           [](Program& program, StateKind kind, int index, Array<uint8_t> saved) {
             nb::gil_scoped_release unlocked;
             program.state(kind).read(index, {saved.data(), saved.size()});
           })
      .def("write_state",
           [](Program& program, StateKind kind, int index, Array<const uint8_t> saved) {
             nb::gil_scoped_release unlocked;
             program.state(kind).write(index, {saved.data(), saved.size()});
           })
      .def("copy_slot",
           [](Program& program, int source, int target) {
             nb::gil_scoped_release unlocked;
             program.state(StateKind::RECURRENT).copy(source, target);
           })
      .def("run", run, "segments"_a, "get_masks"_a.none())
      .def("sample", sample)
      .def("logprobs",
           [](const Program& program, size_t output) {
             if (output >= program.sampled().size()) throw nb::index_error();
             const SampledToken& sampled = program.sampled()[output];
             return std::pair(sampled.logprob, sampled.top);
           })
      .def("routes",
           [](const Program& program) {
             return nb::bytes(program.routes().data(), program.routes().size_bytes());
           })
      .def("profile", &Program::profile)
      .def("seconds", &Program::seconds);
}

}  // namespace shunter
