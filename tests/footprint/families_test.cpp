// The footprint benchmark's families, against bounds that are relative to their live bytes.
#include "footprint/families.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "footprint/player.hpp"
#include "support/support.hpp"

namespace holdfast::test {
namespace {

using bench::footprint::measurement;
using bench::footprint::workload;

/// What the better of expandable segments and the driver's pool needs on an H200, for the worst of
/// seeds 1 to 3. Both figures are percentages of the peak live bytes, rounded up.
struct peer_bound {
  std::string_view prefix;
  std::size_t peak;
  std::size_t idle_after_trim;
};

constexpr std::array<peer_bound, 14> peer_bounds{{
    {"survivors/after_", 102, 2},
    {"survivors/between_4KiB-64KiB", 101, 1},
    {"survivors/between_64KiB-1MiB", 101, 1},
    {"survivors/between_1MiB-8MiB", 185, 80},
    {"survivors/between_8MiB-64MiB", 131, 19},
    {"survivors/between_4KiB-64MiB", 121, 7},
    {"growing/buffers", 119, 10},
    {"growing/buffer", 138, 8},
    {"growing/vector", 102, 2},
    {"phases/clean", 125, 0},
    {"phases/leftovers", 156, 51},
    {"pipeline/", 1180, 4},
    {"tenants/roomy", 405, 6},
    {"tenants/short", 175, 6},
}};

std::size_t with_allowance(std::size_t bytes) { return bytes + bytes / 50 + 32 * mib; }

/// Where holdfast's peak is above the driver's pool, as a percentage of the live bytes. A page
/// serves bound blocks of another zone only after a wait for the device, as with expandable
/// segments.
struct own_bound {
  std::string_view prefix;
  std::string_view contender;
  std::size_t peak;
};

constexpr std::array<own_bound, 1> own_bounds{{{"phases/", "bound_arena", 160}}};

void expect_near_peers(const workload& work, std::string_view contender, const measurement& got) {
  const auto bound = std::ranges::find_if(
      peer_bounds, [&](const peer_bound& each) { return work.name.starts_with(each.prefix); });
  ASSERT_NE(bound, peer_bounds.end());
  const auto own = std::ranges::find_if(own_bounds, [&](const own_bound& each) {
    return work.name.starts_with(each.prefix) && contender.starts_with(each.contender);
  });
  const std::size_t peak = own != own_bounds.end() ? own->peak : bound->peak;
  EXPECT_LE(got.peak.reserved, with_allowance(got.peak.live * peak / 100));
  EXPECT_LE(got.trimmed.reserved,
            with_allowance(got.trimmed.live + got.peak.live * bound->idle_after_trim / 100));
}

void expect_four_times_live(const workload& /*work*/, std::string_view /*contender*/,
                            const measurement& got) {
  EXPECT_LE(got.peak.reserved, 4 * got.peak.live);
}

bench::footprint::contender contender_named(std::string_view name) {
  for (const bench::footprint::contender& each : bench::footprint::arenas()) {
    if (each.name == name) return each;
  }
  throw std::invalid_argument("no such contender");
}

/// Calls `check` for each workload of `family` that the contender plays.
template <class Check>
void play_family(std::string_view family, std::string_view name, std::uint64_t seeds,
                 const Check& check) {
  const bench::footprint::contender who = contender_named(name);
  std::size_t played = 0;
  for (std::uint64_t seed = 1; seed <= seeds; ++seed) {
    for (const workload& work : bench::footprint::families(seed)) {
      if (!work.name.starts_with(family) || !who.plays(work)) continue;
      SCOPED_TRACE(work.name + ", seed " + std::to_string(seed) + ", on " + who.name);
      const measurement got = play(work, who);
      EXPECT_EQ(got.error, "");
      EXPECT_LE(got.peak.taken, got.peak.reserved) << "the statistics miss some memory";
      check(work, name, got);
      ++played;
    }
  }
  EXPECT_GT(played, 0U);
}

void expect_both_interfaces_near_peers(std::string_view family) {
  play_family(family, "device_arena", 3, expect_near_peers);
  play_family(family, "bound_arena", 3, expect_near_peers);
}

class Families : public fixture {};

TEST_F(Families, SurvivorsStayNearThePeers) { expect_both_interfaces_near_peers("survivors/"); }

TEST_F(Families, GrowingBuffersStayNearThePeers) { expect_both_interfaces_near_peers("growing/"); }

TEST_F(Families, PhasesStayNearThePeers) { expect_both_interfaces_near_peers("phases/"); }

TEST_F(Families, TenantsStayNearThePeers) {
  play_family("tenants/", "device_arena", 3, expect_near_peers);
}

TEST_F(Families, ALimitAtTheUnlimitedPeakCausesNoFailure) {
  for (const char* name : {"device_arena", "bound_arena"}) {
    for (const char* family : {"survivors/", "growing/", "phases/"}) {
      play_family(family, name, 1, [](workload work, std::string_view who, const measurement& got) {
        work.limit = got.peak.reserved;
        EXPECT_EQ(play(work, contender_named(who)).error, "");
      });
    }
  }
}

// The remaining bounds are holdfast's own goals. The peers do not pace a host that runs ahead.

TEST_F(Families, ClassicSegmentsFollowGrowingBuffers) {
  play_family("growing/", "classic_arena", 3, expect_four_times_live);
}

TEST_F(Families, PinnedSegmentsFollowAGrowingBuffer) {
  play_family("growing/", "pinned_arena", 1, expect_four_times_live);
}

TEST_F(Families, AHostFarAheadOfAPipelineIsPaced) {
  play_family("pipeline/", "device_arena", 1,
              [](const workload& work, std::string_view name, const measurement& got) {
                expect_near_peers(work, name, got);
                EXPECT_LE(got.peak.reserved, 4 * gib);
              });
}

TEST_F(Families, AHostFarAheadOfItsStagingIsPaced) {
  play_family("pipeline/", "pinned_arena", 1,
              [](const workload& /*work*/, std::string_view /*name*/, const measurement& got) {
                EXPECT_LE(got.peak.reserved, gib);
              });
}

}  // namespace
}  // namespace holdfast::test
