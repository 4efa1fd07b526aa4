// A temporary goes, largest first, wherever memory is idle while it lives: where a saved tensor has
// been read for the last time, where a result has yet to be written, or on another temporary.
//
// There are two ways to hold the rest. Pooled, they share one allocation, and everything is
// allocated before the first step. Otherwise each comes and goes by itself, which costs the host
// more and can lower the peak.
#include "layer/placement.h"

#include <algorithm>
#include <limits>

#include "tuning/host.h"

namespace tileformer::layer {
namespace {

using Kind = Allocation::Kind;
constexpr int kForEver = std::numeric_limits<int>::max();

class Placement {
 public:
  Placement(const Plan& plan, bool pooled)
      : places_(plan.places),
        allocations_(plan.allocations),
        pooled_(pooled),
        last_step_(static_cast<int>(plan.steps.size()) - 1) {
    std::vector<int> temporaries;
    for (size_t id = 0; id < places_.size(); ++id) {
      Place& place = places_[id];
      if (place.allocation >= 0) {
        hold(place);
      } else if (place.first_step >= 0) {
        temporaries.push_back(static_cast<int>(id));
      }
    }
    std::stable_sort(temporaries.begin(), temporaries.end(),
                     [&](int a, int b) { return places_[a].bytes > places_[b].bytes; });
    for (const int id : temporaries) find_room(places_[id]);
  }

  void apply(Plan& plan) && {
    plan.places = std::move(places_);
    plan.allocations = std::move(allocations_);
    plan.pooled = pooled_;
  }

  int64_t peak() const { return peak_of(allocations_, last_step_); }

  static int64_t peak_of(const std::vector<Allocation>& allocations, int last_step) {
    int64_t peak = 0;
    for (int step = 0; step <= last_step; ++step) {
      int64_t held = 0;
      for (const Allocation& a : allocations) {
        const bool is_freed = a.kind == Kind::kScratch && a.last_step < step;
        if (a.kind != Kind::kGiven && a.first_step <= step && !is_freed) held += a.bytes;
      }
      peak = std::max(peak, held);
    }
    return peak;
  }

 private:
  // Bytes of an allocation that are in use during some steps.
  struct Claim {
    int allocation;
    int64_t begin, end;
    int first_step, last_step;
  };

  // For a buffer whose place the planner has fixed.
  void hold(const Place& place) {
    Allocation& allocation = allocations_[place.allocation];
    if (allocation.kind == Kind::kSpent) return claim(place, -1, place.last_step);
    if (allocation.kind != Kind::kResult) return;
    const int first_step = std::max(place.first_step, 0);
    claim(place, first_step, kForEver);
    if (!pooled_ && place.bytes == allocation.bytes) allocation.first_step = first_step;
  }

  // Keeps the claims in the order of their addresses.
  void claim(const Place& place, int first_step, int last_step) {
    const auto later = std::find_if(claims_.begin(), claims_.end(),
                                    [&](const Claim& other) { return other.begin > place.offset; });
    claims_.insert(
        later, {place.allocation, place.offset, place.offset + place.bytes, first_step, last_step});
  }

  int64_t lowest_offset(const Place& place, int allocation) const {
    int64_t offset = 0;
    for (const Claim& other : claims_) {
      const bool at_once =
          other.first_step <= place.last_step && place.first_step <= other.last_step;
      if (other.allocation != allocation || !at_once) continue;
      if (offset + place.bytes <= other.begin) break;
      offset = std::max(offset, round_up(other.end, kBufferAlignment));
    }
    return offset;
  }

  void find_room(Place& place) {
    place.allocation = static_cast<int>(allocations_.size());
    for (int index = 0; index < static_cast<int>(allocations_.size()); ++index) {
      Allocation& allocation = allocations_[index];
      const bool is_pool = pooled_ && allocation.kind == Kind::kScratch;
      const bool is_there =
          allocation.kind == Kind::kSpent ||
          (allocation.kind == Kind::kResult && allocation.first_step <= place.first_step);
      const bool may_fit = is_there && place.bytes <= allocation.bytes;
      if (!is_pool && !may_fit) continue;
      const int64_t offset = lowest_offset(place, index);
      if (is_pool) allocation.bytes = std::max(allocation.bytes, offset + place.bytes);
      if (offset + place.bytes > allocation.bytes) continue;
      place.allocation = index, place.offset = offset;
      break;
    }
    if (place.allocation == static_cast<int>(allocations_.size())) {
      allocations_.push_back({Kind::kScratch, 0, place.bytes, DType::kFloat32,
                              pooled_ ? 0 : place.first_step,
                              pooled_ ? last_step_ : place.last_step});
    }
    claim(place, place.first_step, place.last_step);
  }

  std::vector<Place> places_;
  std::vector<Allocation> allocations_;
  bool pooled_;
  int last_step_;
  std::vector<Claim> claims_;
};

}  // namespace

void place_temporaries(Plan& plan, int64_t host_bound_bytes) {
  Placement pooled(plan, true);
  const int64_t peak = pooled.peak();
  if (peak > host_bound_bytes) {
    Placement separate(plan, false);
    if (peak - separate.peak() > peak / tuning::kPoolingTolerance) {
      return std::move(separate).apply(plan);
    }
  }
  std::move(pooled).apply(plan);
}

int64_t peak_bytes(const Plan& plan) {
  return Placement::peak_of(plan.allocations, static_cast<int>(plan.steps.size()) - 1);
}

}  // namespace tileformer::layer
