// A small cache, which forgets what has gone unused for longest. It suits keys that mostly repeat
// the last few, since it is searched from the newest on.
#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <utility>

namespace tileformer {

template <class Key, class Value>
class RecentlyUsed {
 public:
  explicit RecentlyUsed(size_t capacity) : capacity_(capacity) {}

  // The reference lasts until the next call. `Probe` is anything that a key can be made from.
  template <class Probe, class Make>
  const Value& get(const Probe& probe, Make make) {
    const auto found = std::find_if(entries_.begin(), entries_.end(),
                                    [&](const auto& entry) { return entry.first == probe; });
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
    } else {
      entries_.emplace_front(Key(probe), make());
      if (entries_.size() > capacity_) entries_.pop_back();
    }
    return entries_.front().second;
  }

 private:
  size_t capacity_;
  std::list<std::pair<Key, Value>> entries_;
};

}  // namespace tileformer
