// Memory that a thread keeps between calls, since fresh pages cost more than filling them.
#pragma once
#include <sys/mman.h>

#include <memory>

#include "image.h"

namespace uffc {

class Scratch {
 public:
  // Room for `count` values, until the next call.
  template <class Value>
  Value* take(int64_t count) {
    const int64_t needed = ceil_div(count * sizeof(Value), sizeof(HugePage));
    if (needed > size_) {
      pages_.reset(new HugePage[needed]);
      size_ = needed;
      madvise(pages_.get(), needed * sizeof(HugePage), MADV_HUGEPAGE);
    }
    return reinterpret_cast<Value*>(pages_.get());
  }

 private:
  struct alignas(1 << 21) HugePage {};
  std::unique_ptr<HugePage[]> pages_;
  int64_t size_ = 0;
};

// No pass calls another, so they all share these.
inline thread_local Scratch first_scratch, second_scratch;

}  // namespace uffc
