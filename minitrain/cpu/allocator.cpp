// Large CPU tensors, packed into one range of addresses that holds nothing else.
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

namespace {

constexpr size_t kLarge = 1 << 16;
constexpr size_t kHeader = 64;  // holds the block's size, and keeps PyTorch's alignment

char *begin, *end;
// Never destroyed, because tensors are still freed while the process exits.
auto& holes = *new std::map<char*, size_t>;
auto& mutex = *new std::mutex;

// From the smallest hole that fits, or null.
void* take(size_t bytes) {
  size_t size = kHeader + (bytes + kHeader - 1) / kHeader * kHeader;
  std::lock_guard lock(mutex);
  auto best = holes.end();
  for (auto hole = holes.begin(); hole != holes.end(); ++hole)
    if (hole->second >= size && (best == holes.end() || hole->second < best->second)) best = hole;
  if (best == holes.end()) return nullptr;
  auto [block, room] = *best;
  holes.erase(best);
  if (room > size) holes[block + size] = room - size;
  *reinterpret_cast<size_t*>(block) = size;
  return block + kHeader;
}

void release(void* data) {
  if (data < begin || data >= end) return c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  c10::profiledCPUMemoryReporter().Delete(data);
  char* block = static_cast<char*>(data) - kHeader;
  std::lock_guard lock(mutex);
  auto hole = holes.emplace(block, *reinterpret_cast<size_t*>(block)).first;
  auto merge_with_next = [](auto first) {
    auto next = std::next(first);
    if (next == holes.end() || first->first + first->second != next->first) return;
    first->second += next->second;
    holes.erase(next);
  };
  merge_with_next(hole);
  if (hole != holes.begin()) merge_with_next(std::prev(hole));
}

struct Pool final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = kLarge <= bytes && bytes < size_t(end - begin) ? take(bytes) : nullptr;
    if (!data) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, &release, c10::DeviceType::CPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

// Pages cost memory only once they are used. Returns whether the addresses could be reserved.
extern "C" bool use_pool(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* range = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (range == MAP_FAILED) return false;
  madvise(range, bytes, MADV_HUGEPAGE);
  begin = static_cast<char*>(range);
  end = begin + bytes;
  holes[begin] = bytes;
  c10::SetCPUAllocator(new Pool, /*priority=*/1);
  return true;
}
