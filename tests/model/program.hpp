// What one seed decides, and what the threads of its program share.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "model/dice.hpp"
#include "model/model.hpp"
#include "model/subject.hpp"
#include "model/watchdog.hpp"

namespace holdfast::test::model {

/// How much of each thing a run has reached.
struct tally {
  using count = std::atomic<std::uint64_t>;
  count operations{0};
  std::array<count, 3> captures{};  // that ended valid, by mode
  count invalidated_captures{0};
  count launches{0};
  count reuses{0};
  count scratch_reuses{0};
  count recorded_reuses{0};
  count frees_in_other_context{0};
  count owned_captures{0};
  count reuses_ordered_by_resource{0};
  count refusals{0};
  count trims{0};
  count resources{0};
  count refusals_on_a_budget{0};
  count growths{0};
  count shrinks_under_a_graph{0};
  count pauses{0};
  count reuses_at_another_address{0};

  std::uint64_t valid_captures() const { return captures[0] + captures[1] + captures[2]; }
};

struct block {
  std::shared_ptr<subject> source;
  word* start = nullptr;
  std::size_t bytes = 0;
  word stamp = 0;
  std::size_t max_bytes = 0;  // of a growable block
  bool is_stamped = false;
  bool has_recorded_use = false;
  bool is_stamped_in_capture = false;
  bool is_off_limits = false;  // it outlives the capture whose scratch it shares
  std::shared_ptr<tenancy> record = std::make_shared<tenancy>();
};

/// A block on its way to another thread, which waits for `sent` before it uses the block.
struct parcel {
  block contents;
  CUevent sent = nullptr;
  frontier known;
};

class program {
 public:
  program(std::uint64_t number, unsigned thread_count, device_work& device, tally& totals)
      : seed(number), threads(thread_count), work(device), counts(totals) {
    dice random(seed);
    shares_legacy_stream = random.one_in(2);
    has_other_context = random.one_in(3) && work.other_context() != nullptr;
    const std::size_t size_bits = has_large_blocks() ? 26 : 10 + 4 * random.below(4);
    sizes_.resize(1 + random.below(12));
    for (std::size_t& size : sizes_) size = any_size(random, size_bits);
    if (random.one_in(4)) shared_budget.emplace((2 * least_limit()) << random.below(3));
    subjects_.resize(is_mixed() || shared_budget ? 3 : 1);
    for (auto& each : subjects_) each = make_subject(random);
  }

  const std::uint64_t seed;
  const unsigned threads;
  device_work& work;
  tally& counts;
  address_book addresses;
  address_book physical_addresses;  // of mapped pages, which only the simulated driver tells
  std::optional<budget> shared_budget;
  std::atomic<word> stamps{0};
  std::atomic<int> groups{0};
  // Any use of the legacy stream ruins a capture on a blocking stream. So several threads get one
  // or the other, and only a single thread gets both.
  bool shares_legacy_stream = false;
  bool has_other_context = false;

  bool has_legacy_stream() const { return threads == 1 || shares_legacy_stream; }
  bool captures_blocking_streams() const { return threads == 1 || !shares_legacy_stream; }

  /// No other thread may use an arena during a pause.
  bool may_pause(const subject& source) const { return threads == 1 && source.maps_pages(); }

  /// Mostly one of a few, so that freed blocks fit later requests.
  std::size_t pick_size(dice& random) {
    return random.one_in(8) ? any_size(random, 22) : random.pick(sizes_);
  }

  std::shared_ptr<subject> pick_subject(dice& random) {
    const std::lock_guard lock(mutex_);
    return random.pick(subjects_);
  }

  /// The old resource dies on whichever thread frees its last block, perhaps before its graphs.
  void replace_subject(dice& random) {
    if (++replacements_ > 4) return;
    std::shared_ptr<subject> other = make_subject(random);
    const std::lock_guard lock(mutex_);
    random.pick(subjects_).swap(other);
  }

  std::vector<std::shared_ptr<subject>> take_subjects() { return std::move(subjects_); }

  void post(parcel sent) {
    const std::lock_guard lock(mutex_);
    parcels_.push_back(std::move(sent));
  }

  std::vector<parcel> collect() {
    const std::lock_guard lock(mutex_);
    return std::exchange(parcels_, {});
  }

 private:
  // Consecutive seeds take the resources in turn, then several at once, and then three times
  // the arena that maps pages, twice with blocks large enough to be stitched.
  unsigned turn() const { return static_cast<unsigned>(seed % (species_count + 4)); }
  bool is_mixed() const { return turn() == species_count; }
  bool has_large_blocks() const { return turn() > species_count + 1; }
  std::size_t least_limit() const { return has_large_blocks() ? 64 * mib : 4 * mib; }

  static std::size_t any_size(dice& random, std::size_t bits) {
    const std::size_t scale = std::size_t{1} << (bits - random.below(7));
    return random.one_in(4) ? scale : sizeof(word) + random.below(scale);
  }

  std::shared_ptr<subject> make_subject(dice& random) {
    recipe wanted{turn() < species_count ? static_cast<species>(turn()) : species::device_arena};
    if (is_mixed()) wanted.type = static_cast<species>(random.below(species_count));
    if (random.one_in(2)) wanted.limit = least_limit() << random.below(5);
    if (random.one_in(8)) wanted.initial_size = 2 * mib;
    if (shared_budget && wanted.is_arena()) {
      wanted.budget = shared_budget;
      wanted.limit = std::min(wanted.limit, shared_budget->limit());
      wanted.initial_size = 0;  // which the others might leave no room for
    }
    // A program has at most seven resources, so this keeps real managed memory under 1 GiB.
    if (wanted.is_managed() && !work.simulated) wanted.limit = std::min(wanted.limit, 48 * mib);
    ++counts.resources;
    auto made =
        watchdog::watch("construction", waits::never, [&] { return subject::make(wanted); });
    return {made.release(), [](subject* dying) {
              watchdog::watch("destruction", waits::maybe, [&] { delete dying; });
            }};
  }

  std::vector<std::size_t> sizes_;
  std::atomic<unsigned> replacements_{0};
  std::mutex mutex_;
  std::vector<std::shared_ptr<subject>> subjects_;
  std::vector<parcel> parcels_;
};

}  // namespace holdfast::test::model
