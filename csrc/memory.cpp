#include "memory.h"

#include <sys/mman.h>

#include <new>

namespace shunter {

namespace {
constexpr size_t kHugePage = 2 << 20;
}

Memory::Memory(size_t size) : size_(size), mapped_(size + kHugePage) {
  mapping_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<uint8_t*>(mapping_) + (-reinterpret_cast<uintptr_t>(mapping_) % kHugePage);
#ifdef MADV_HUGEPAGE
  // Decoding reads every weight once per token, and with small pages misses the TLB at every 4 kB.
  madvise(data_, size, MADV_HUGEPAGE);
#endif
}

Memory::~Memory() { munmap(mapping_, mapped_); }

}  // namespace shunter
