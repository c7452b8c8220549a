// What `on_out_of_memory` is told, and what it may do in a capture.
#include <functional>
#include <optional>

#include "core/helpers.hpp"

namespace holdfast::test {

template <class Resource>
class Callback : public fixture {
 protected:
  std::function<bool(const shortage&)> remedy = [](const shortage&) { return false; };
  int calls = 0;
  const Resource resource{
      {.limit = 16 * mib, .on_out_of_memory = [this](const out_of_memory& failure) {
         ++calls;
         return remedy(failure.details());
       }}};
  const stream s;
};

TYPED_TEST_SUITE(Callback, device_resources, );

TYPED_TEST(Callback, IsToldOfTheStreamAndTheCapture) {
  const buffer<char> most(this->s, this->resource, 12 * mib);
  shortage told;
  this->remedy = [&](const shortage& details) { return told = details, false; };
  EXPECT_THROW(temporary(this->resource, this->s, 8 * mib), out_of_memory);
  EXPECT_EQ(told.stream, stream_ref(this->s));
  EXPECT_FALSE(told.capture);
  const native_graph captured(this->s, [&] {
    EXPECT_THROW(temporary(this->resource, this->s, 8 * mib), out_of_memory);
    EXPECT_EQ(told.capture, driver::capture_of(this->s.get()).id);
  });
  EXPECT_THROW(static_cast<void>(this->resource.allocate_sync(8 * mib)), out_of_memory);
  EXPECT_FALSE(told.stream);
}

TYPED_TEST(Callback, IsNotAskedForWhatCouldNeverFit) {
  EXPECT_THROW(temporary(this->resource, this->s, 17 * mib), out_of_memory);
  EXPECT_EQ(this->calls, 0);
}

TYPED_TEST(Callback, GoesWithTheLastHandleEvenIfAGraphKeepsTheResource) {
  const auto token = std::make_shared<int>();
  const graph keeper = graph::capture(this->s, [&] {
    temporary(TypeParam({.on_out_of_memory = [token](const out_of_memory&) { return false; }}),
              this->s, mib);
  });
  EXPECT_EQ(token.use_count(), 1);
}

TYPED_TEST(Callback, MayFreeABlockOfTheCapture) {
  const native_graph captured(this->s, [&] {
    std::optional<buffer<char>> cached(std::in_place, this->s, this->resource, 12 * mib);
    cached->fill(1);
    this->remedy = [&](const shortage&) { return std::exchange(cached, std::nullopt).has_value(); };
    EXPECT_NO_THROW(temporary(this->resource, this->s, 12 * mib));
  });
  EXPECT_EQ(this->calls, 1);
}

TYPED_TEST(Callback, CannotSpillIntoACaptureAndSoLosesNoData) {
  const pinned_arena host;
  std::optional<buffer<char>> only_copy(std::in_place, this->s, this->resource, 12 * mib);
  only_copy->fill(7);
  pinned_buffer<char> spilled(this->s, host, 12 * mib);
  this->remedy = [&](const shortage&) {
    spilled.copy_from(*only_copy);
    only_copy.reset();
    return true;
  };
  const native_graph captured(
      this->s, [&] { EXPECT_THROW(temporary(this->resource, this->s, 12 * mib), out_of_memory); });
  EXPECT_EQ(captured.node_count(), 0U);
  synchronize(this->s);
  EXPECT_TRUE(only_copy && holds(only_copy->data(), 12 * mib, 7));
}

TYPED_TEST(Callback, AnotherLibrarysSpillIntoACaptureIsAnError) {
  const buffer<char> most(this->s, this->resource, 12 * mib);
  buffer<char> elsewhere(this->s, device_arena(), 4);
  this->remedy = [&](const shortage&) {
    return copy(this->s, elsewhere.data(), most.data(), 4), true;
  };
  const native_graph captured(this->s, [&] {
    EXPECT_TRUE(
        throws_saying<error>([&] { temporary(this->resource, this->s, 8 * mib); }, "has not run"));
  });
  EXPECT_EQ(this->calls, 1);
}

}  // namespace holdfast::test
