// free_ranges against a map of every unit.
#include <algorithm>
#include <random>

#include "support/resources.hpp"

namespace holdfast::test {

class Placement : public ::testing::TestWithParam<unsigned> {};

TEST_P(Placement, AgreesWithAMapOfEveryUnit) {
  using namespace placement;
  constexpr std::size_t units = 2048;
  constexpr address wall = 700 * unit;
  constexpr int taken = -1;
  std::mt19937 random(GetParam());
  std::vector<int> model(units, everyone);
  const auto cells = [&](range r) {
    return std::span(model).subspan(r.begin / unit, r.size / unit);
  };
  free_ranges ranges;
  ranges.add_owner(1);
  ranges.add_owner(2);
  ranges.add_wall(wall);
  ranges.give({0, wall}, zone::large);
  ranges.give({wall, units * unit - wall}, zone::large);
  std::vector<range> live;
  for (int step = 0; step < 3000; ++step) {
    const auto who = static_cast<owner>(random() % 3);
    if (const auto dice = random() % 100; dice < 50) {
      const request wanted{(1 + random() % (1U << random() % 8)) * unit, unit << random() % 4,
                           zone::large};
      const rights usable{{who}};
      const auto free_for_us = [&](range r) {
        return (r.begin >= wall || r.end() <= wall) &&
               std::ranges::all_of(cells(r), [&](int cell) { return cell == 0 || cell == who; });
      };
      address begin = ranges.take(wanted, usable);
      if (begin == nowhere) begin = ranges.take_across(wanted, usable, unlimited);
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
      ranges.give(live.back(), zone::large, who);
      std::ranges::fill(cells(live.back()), who);
      live.pop_back();
    } else if (who != everyone) {
      ranges.disown(who);
      std::ranges::replace(model, who, everyone);
    }
    ASSERT_TRUE(ranges.validate()) << "step " << step;
    ASSERT_EQ(ranges.bytes(who) / unit, static_cast<std::size_t>(std::ranges::count(model, who)));
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, Placement, ::testing::Range(1U, 5U));

TEST(PlacementOfRuns, NeighboursMergeExceptAtAWall) {
  using namespace placement;
  free_ranges ranges;
  ranges.add_wall(1024);
  const std::vector<range> blocks{{512, 256}, {768, 256}, {256, 256}, {1280, 256}, {1024, 256}};
  ranges.give(blocks, everyone);
  EXPECT_TRUE(ranges.validate());
  EXPECT_EQ(ranges.list(everyone), (std::vector<range>{{256, 768}, {1024, 512}}));
}

TEST(SizeClasses, RoundUpByAtMostAnEighthAndAreStable) {
  using detail::size_class;
  for (std::size_t bytes = 1; bytes <= placement::largest_small_block; ++bytes) {
    const std::size_t size = size_class::round(bytes);
    ASSERT_TRUE(size >= bytes && size - bytes < std::max(placement::unit, bytes / 8 + 1)) << bytes;
    ASSERT_EQ(size_class::of(size), size_class::of(bytes));
  }
}

}  // namespace holdfast::test
