// The expert cache gives each expert's own weights, whatever is guessed, dropped, evicted, warmed
// or lost meanwhile, and fails exactly the experts that cannot be read.
#include <sys/uio.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "streaming/cache.h"
#include "thread_pool.h"

using namespace shunter;
using namespace shunter::streaming;

namespace {

constexpr int kLayers = 3, kExperts = 12, kRows = 64, kColumns = 96, kSteps = 300;
constexpr Format kFormat = Format::Q8_0;
constexpr size_t kMatrixBytes = kRows * kColumns / 32 * 34, kSlotBytes = 3 * kMatrixBytes;
constexpr size_t kHeaderBytes = 77;
constexpr Mlp::Part kParts[] = {Mlp::GATE, Mlp::UP, Mlp::DOWN};
const Kernels kNoKernels{};  // Nothing here is quantised or multiplied.

void require(bool holds, const char* what) {
  if (!holds) std::printf("FAILED: %s\n", what), std::exit(1);
}

// Stacked as in GGUF, so that neighbours are read together.
size_t offset_of(int layer, int expert, int part) {
  return kHeaderBytes + ((layer * 3 + part) * kExperts + expert) * kMatrixBytes;
}

// The file stops within the very last matrix, and another has no descriptor.
bool is_lost(int layer, int expert) {
  return (layer == kLayers - 1 && expert == kExperts - 1) || (layer == 0 && expert == 5);
}

struct Slots {
  std::shared_ptr<Memory> memory;
  std::vector<Mlp> mlps;

  explicit Slots(int count) : memory(std::make_shared<Memory>(count * kSlotBytes)) {
    const auto at = [&](int i) {
      return Matrix(kFormat, kRows, kColumns, memory, i * kMatrixBytes);
    };
    for (int i = 0; i < 3 * count; i += 3) mlps.push_back({at(i), at(i + 1), at(i + 2)});
  }
};

struct Model {
  std::mt19937 random{1};
  std::vector<uint8_t> bytes = std::vector<uint8_t>(offset_of(kLayers, 0, 0));
  std::FILE* file = std::tmpfile();
  Slots resident{kLayers * kExperts};
  std::vector<ExpertCache::StoredLayer> layers;

  Model() {
    for (uint8_t& byte : bytes) byte = random();
    require(write(fileno(file), bytes.data(), bytes.size() - 9) > 0, "writing the file");
    for (int layer = 0; layer < kLayers; ++layer) {
      layers.push_back({std::vector<int>(kExperts), std::vector<StoredExpert>(kExperts)});
      for (int expert = 0; expert < kExperts; ++expert) {
        for (Mlp::Part part : kParts) {
          const size_t offset = offset_of(layer, expert, part);
          const bool closed = layer == 0 && is_lost(layer, expert) && part == Mlp::UP;
          const Extent extent{closed ? -1 : fileno(file), offset, kMatrixBytes};
          layers[layer].experts[expert].push_back({kFormat, 1, extent});
          resident.mlps[layer * kExperts + expert][part].fill(kNoKernels, 0, kFormat,
                                                              {&bytes[offset], kMatrixBytes});
        }
      }
    }
  }

  std::vector<int> some_experts() {
    std::vector<int> experts;
    for (int expert = 0, one_in = 1 + random() % 4; expert < kExperts; ++expert) {
      if (random() % one_in == 0) experts.push_back(expert);
    }
    return experts;
  }
};

void run_steps(Model& model, int capacity, int buffers, int threads) {
  Slots slots(capacity + 1), passing(kExperts);  // The latter for experts that are not kept.
  const Mlp* first_slot = slots.mlps.data();
  const auto slot_pool = std::make_shared<SlotPool>(slots.memory, std::move(slots.mlps), kSlotBytes,
                                                    kLayers, kExperts);
  ExpertCache cache({slot_pool}, model.layers, buffers, threads);
  std::atomic<bool> running{true};
  std::thread upkeep([&] {
    for (unsigned turn = 0; running; ++turn) {
      cache.limit(turn % 8 ? 1 : turn % 3 / 3.0);
      cache.warm(kNoKernels);
      cache.take_failures();
      require(cache.counters().bytes <= capacity * kSlotBytes, "the cache keeps to its size");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });

  ThreadPool pool(2);
  for (int turn = 0; turn < kSteps * kLayers; ++turn) {
    const int layer = turn % kLayers;
    std::vector<int> demand(kExperts), served(kExperts);
    for (int expert : model.some_experts()) demand[expert] = 1;
    cache.request(layer, demand);
    cache.expect((layer + 1) % kLayers, model.some_experts());
    if (model.random() % 16 == 0) {
      cache.abandon();
      continue;
    }
    const auto fill = [&](const Wave::Expert& expert, Mlp::Part part) {
      Mlp& slot = expert.kept ? *expert.slot : passing.mlps[expert.number];
      pool.run(expert.load ? kRows / kPanelRows : 0,
               [&](int panel, int) { expert.load->fill(kNoKernels, part, panel, slot); });
    };
    cache.supply(layer, demand, 1, [&](const Wave& wave) {
      for (const Wave::Expert& expert : wave.inner) fill(expert, Mlp::GATE), fill(expert, Mlp::UP);
      for (const Wave::Expert& expert : wave.outer) {
        fill(expert, Mlp::DOWN);
        const size_t index = layer * kExperts + expert.number;
        const uint8_t* held = expert.kept
                                  ? slots.memory->data() + (expert.slot - first_slot) * kSlotBytes
                                  : passing.memory->data() + expert.number * kSlotBytes;
        require(!std::memcmp(held, model.resident.memory->data() + index * kSlotBytes, kSlotBytes),
                "a slot holds its expert");
        require(!is_lost(layer, expert.number), "a lost expert is not served");
        ++served[expert.number];
      }
      for (int expert : wave.failed) {
        require(is_lost(layer, expert), "only a lost expert fails");
        ++served[expert];
      }
    });
    require(served == demand, "each wanted expert comes once");
  }
  running = false;
  upkeep.join();
}

}  // namespace

// Takes the place of the C library's, so that lone reads come up short and must be continued.
extern "C" ssize_t pread(int descriptor, void* room, size_t size, off_t offset) {
  const iovec piece{room, std::min(size, kAlignment)};
  return preadv(descriptor, &piece, 1, offset);
}

int main() {
  Model model;
  for (int capacity : {0, 7, kLayers * kExperts}) {
    run_steps(model, capacity, 4, 1);
    run_steps(model, capacity, 16, 4);
  }
  std::printf("experts: every wave held the right weights\n");
}
