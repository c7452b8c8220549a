// A case that the random programs reach too rarely.
#include <holdfast/graph/graph.hpp>

#include "model/subject.hpp"
#include "support/support.hpp"

namespace holdfast::test::model {
namespace {

class OlderBlocks : public fixture {};

// The graph is never launched, so nothing but the capture's origin follows the earlier work.
TEST_F(OlderBlocks, OneThatABranchFreesWaitsForTheWorkBeforeTheCapture) {
  const auto source = subject::make({species::device_arena});
  const stream origin;
  const stream branch;
  void* const older = source->allocate(origin, 4 * mib, 256);
  const gate stall(origin);
  fill(origin, older, 4, 1);
  graph::capture(origin, [&] {
    order(origin, branch);
    source->deallocate(branch, older, 4 * mib);
    order(branch, origin);
  });
  for (int i = 0; i < 4; ++i) {
    source->flush(branch);
    synchronize(branch);
    EXPECT_FALSE(overlap(source->allocate_sync(4 * mib, 256), 4 * mib, older, 4 * mib));
  }
}

}  // namespace
}  // namespace holdfast::test::model
