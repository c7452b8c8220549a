// Says what is wrong with a pointer or a size that an arena was given.
#pragma once

#include <array>
#include <cstddef>
#include <cstdio>
#include <stdexcept>
#include <string>

#include <holdfast/arena/live_blocks.hpp>
#include <holdfast/driver/api.hpp>
#include <holdfast/pages/region_map.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class misuse {
 public:
  misuse(const block_table& table, const live_blocks& live, const region_map& regions) noexcept
      : table_(table), live_(live), regions_(regions) {}

  /// The record of a live block of that size. Throws `std::invalid_argument` if there is none.
  block_record require(address begin, std::size_t bytes) const {
    const block_record found = table_.record_at(begin);
    if (!found.is(block_record::live)) throw std::invalid_argument(explain_no_block(begin));
    if (bytes != found.bytes()) throw std::invalid_argument(explain_size(begin, bytes, found));
    return found;
  }

  /// For a free. `found` is empty if there was no block to free.
  [[gnu::cold]] void report(address begin, std::size_t bytes, block_record found) const noexcept {
    if (begin == 0) return;
    driver::guarded([&] {
      throw std::invalid_argument(found
                                      ? explain_size(begin, bytes, found) + "; all of it was freed"
                                      : explain_no_block(begin));
    });
  }

 private:
  static std::string text_of(address at) {
    std::array<char, 24> text{};
    std::snprintf(text.data(), text.size(), "0x%zx", at);
    return text.data();
  }

  static std::string explain_size(address begin, std::size_t bytes, block_record found) {
    return "holdfast: wrong size: " + std::to_string(bytes) + " was given for the block of " +
           std::to_string(found.bytes()) + " bytes at " + text_of(begin);
  }

  std::string explain_no_block(address at) const {
    if (!regions_.contains({at, 1})) {
      return "holdfast: foreign pointer: " + text_of(at) + " is not in this arena's memory";
    }
    std::string found =
        "holdfast: double free or use after free: no live block is at " + text_of(at);
    table_.for_each_live([&](address begin, block_record record, const block_table::slot&) {
      if (at == begin) {
        found = "holdfast: wrong kind of free: the block at " + text_of(at) + " needs " +
                (record.is(block_record::bound) ? "deallocate_bound" : "deallocate");
      } else if (at - begin < live_.size_of(record)) {
        found = "holdfast: interior pointer: " + text_of(at) + " is " + std::to_string(at - begin) +
                " bytes into the block at " + text_of(begin);
      }
    });
    return found;
  }

  const block_table& table_;
  const live_blocks& live_;
  const region_map& regions_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
