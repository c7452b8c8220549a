// Placement against a map of every unit.
#include <algorithm>
#include <array>
#include <random>

#include <holdfast/placement/free_space.hpp>

#include "support/resources.hpp"

namespace holdfast::test {

class Placement : public ::testing::TestWithParam<unsigned> {};

TEST_P(Placement, AgreesWithAMapOfEveryUnit) {
  using namespace placement;
  constexpr std::size_t units = 2048;
  constexpr address wall = 700 * unit;
  constexpr int taken = -1;
  std::mt19937 random(GetParam());
  std::vector<int> model(units, 0);  // the set that has each unit
  const auto cells = [&](range r) {
    return std::span(model).subspan(r.begin / unit, r.size / unit);
  };
  const auto joins = [&](address at) { return at != wall; };
  std::array<free_ranges, 3> sets;  // set 0 is shared
  sets[0].give({0, wall}, zone::large, joins);
  sets[0].give({wall, units * unit - wall}, zone::large, joins);
  std::vector<range> live;
  for (int step = 0; step < 3000; ++step) {
    const auto who = static_cast<int>(random() % 3);
    free_ranges& own = sets[static_cast<std::size_t>(who)];
    if (const auto dice = random() % 100; dice < 50) {
      const request wanted{(1 + random() % (1U << random() % 8)) * unit, unit << random() % 4,
                           zone::large};
      const free_space usable({who != 0 ? &own : nullptr, sets.data()}, joins);
      const auto free_for_us = [&](range r) {
        return (r.begin >= wall || r.end() <= wall) &&
               std::ranges::all_of(cells(r), [&](int cell) { return cell == 0 || cell == who; });
      };
      const address begin = usable.take(wanted, unlimited);
      if (begin == nowhere) {
        for (address at = 0; at + wanted.size <= units * unit; at += wanted.alignment) {
          ASSERT_FALSE(free_for_us({at, wanted.size})) << "missed a fit";
        }
        continue;
      }
      live.push_back({begin, wanted.size});
      ASSERT_EQ(begin % wanted.alignment, 0U);
      ASSERT_TRUE(free_for_us(live.back()));
      std::ranges::fill(cells(live.back()), taken);
    } else if (dice < 97 && !live.empty()) {
      std::swap(live[random() % live.size()], live.back());
      own.give(live.back(), zone::large, joins);
      std::ranges::fill(cells(live.back()), who);
      live.pop_back();
    } else if (who != 0) {
      own.give_all_to(sets[0], joins);
      std::ranges::replace(model, who, 0);
    }
    ASSERT_TRUE(own.validate(joins) && sets[0].validate(joins)) << "step " << step;
    ASSERT_EQ(own.bytes() / unit, static_cast<std::size_t>(std::ranges::count(model, who)));
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, Placement, ::testing::Range(1U, 5U));

TEST(PlacementOfRuns, NeighboursMergeExceptAtAWall) {
  using namespace placement;
  free_ranges ranges;
  const auto joins = [](address at) { return at != 1024; };
  const std::vector<range> blocks{{512, 256}, {768, 256}, {256, 256}, {1280, 256}, {1024, 256}};
  ranges.give(blocks, joins);
  EXPECT_TRUE(ranges.validate(joins));
  EXPECT_EQ(ranges.list(), (std::vector<range>{{256, 768}, {1024, 512}}));
}

TEST(SizeClasses, RoundUpByAtMostAnEighthAndAreStable) {
  using detail::size_class;
  for (std::size_t bytes = 1; bytes <= placement::largest_small_block; ++bytes) {
    const std::size_t size = size_class::round(bytes);
    ASSERT_TRUE(size >= bytes && size - bytes < std::max(placement::unit, bytes / 8 + 1)) << bytes;
    ASSERT_EQ(size_class::size(size_class::of(bytes)), size);
  }
}

}  // namespace holdfast::test
