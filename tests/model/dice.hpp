#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

namespace holdfast::test::model {

/// Unlike the standard distributions, it gives the same numbers with every library.
class dice {
 public:
  explicit dice(std::uint64_t seed) : engine_(seed) {}

  std::size_t below(std::size_t bound) { return engine_() % bound; }
  bool one_in(std::size_t n) { return below(n) == 0; }

  template <class Items>
  auto& pick(Items& items) {
    return items[below(items.size())];
  }

  template <class Item>
  Item take(std::vector<Item>& items) {
    std::swap(pick(items), items.back());
    Item taken = std::move(items.back());
    items.pop_back();
    return taken;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace holdfast::test::model
