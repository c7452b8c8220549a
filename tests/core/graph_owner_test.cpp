// holdfast::graph_memory, and the edge of a capture that someone else owns.
#include <optional>

#include "core/helpers.hpp"

namespace holdfast::test {

template <class Resource>
class GraphOwner : public fixture {
 protected:
  ~GraphOwner() override { EXPECT_TRUE(drains(resource)); }

  const Resource resource;
  const stream s;
  const stream other;
  graph_memory owner;
  void* scratch = nullptr;
  native_graph captured{s, [this] {
                          owner = graph_memory(s);
                          scratch = temporary(resource, s, mib);
                        }};
};

TYPED_TEST_SUITE(GraphOwner, all_resources, );

TYPED_TEST(GraphOwner, KeepsTheMemoryWithNoUserObject) {
  EXPECT_EQ(sim::live().user_objects, 0U);
  this->captured.launch(this->s);
  synchronize(this->s);
  this->captured.destroy();
  EXPECT_TRUE(is_kept(this->resource, this->s, this->scratch));
  this->owner.release(this->s);
  EXPECT_FALSE(this->owner);
}

TYPED_TEST(GraphOwner, AReleaseWaitsForTheLaunchAndNotForTheDevice) {
  this->captured.executable();
  const std::uint64_t device_waits = sim::device_waits();
  gate stall(this->s);
  this->captured.launch(this->s);
  this->owner.release(this->s);
  EXPECT_TRUE(is_kept(this->resource, this->other, this->scratch));
  stall.open();
  synchronize(this->s);
  synchronize(this->other);
  EXPECT_FALSE(is_kept(this->resource, this->other, this->scratch));
  EXPECT_EQ(sim::device_waits(), device_waits);
}

TYPED_TEST(GraphOwner, DestroyedDuringALaunchItStillKeepsTheMemory) {
  this->captured.executable();
  const gate stall(this->s);
  this->captured.launch(this->s);
  this->owner = {};
  EXPECT_TRUE(is_kept(this->resource, this->other, this->scratch));
}

TYPED_TEST(GraphOwner, NeedsACaptureToBeginAndAnEagerStreamToEnd) {
  EXPECT_THROW(static_cast<void>(graph_memory(this->s)), std::invalid_argument);
  const native_graph unharmed(this->s, [&] { EXPECT_THROW(this->owner.release(this->s), error); });
  EXPECT_TRUE(this->owner);
  this->owner.release(this->s);
}

class StrangersCapture : public fixture {};

TEST_F(StrangersCapture, DoesNotSwallowAStreamThatABufferMovesTo) {
  const stream theirs;
  const stream mine;
  buffer<char> moving(theirs, device_arena(), kib);
  const native_graph unharmed(theirs, [&] {
    on_other_thread([&] { EXPECT_THROW(moving.set_stream(mine), error); });
    EXPECT_EQ(driver::capture_of(mine.get()).state, driver::stream_state::eager);
  });
}

}  // namespace holdfast::test
