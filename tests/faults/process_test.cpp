// Forks, lost contexts and resets.
#include <sys/wait.h>
#include <unistd.h>

#include <memory>

#include "support/resources.hpp"

namespace holdfast::test {

template <class Resource>
struct in_use {
  in_use() {
    warm_up(resource, s, mib);
    replayed = graph::capture(s, [&] { buffer<int>(s, resource, 9).fill(1); });
    replayed.launch(s);
    live.record_use(stream());
  }

  Resource resource;
  stream s;
  buffer<int> live{s, resource, 1000};
  graph replayed;
};

struct all_in_use {
  in_use<device_arena> a;
  in_use<pinned_arena> b;
  in_use<managed_arena> c;
  in_use<device_pool> d;
  in_use<pinned_pool> e;
  in_use<managed_pool> f;
};

TEST(Process, AForkedChildDropsWhatItInheritedInSilenceAndCannotAllocate) {
  in_fresh_process([] {
    use_device();
    auto all = std::make_unique<all_in_use>();
    set_diagnostic_handler([](severity, std::string_view) { _exit(2); });
    const pid_t child = fork();
    if (child == 0) {
      const auto refused = [](const std::function<void()>& use) {
        if (!throws_saying<error>(use, "forked child")) _exit(3);
      };
      refused([&] { (void)all->a.resource.allocate(all->a.s, mib); });
      refused([&] { (void)all->b.resource.allocate_sync(mib); });
      refused([&] { (void)all->d.resource.allocate(all->d.s, mib); });
      refused([&] { all->c.resource.trim(); });
      refused([] { device_arena(); });
      all.reset();
      _exit(sim::violations() == 0 ? 0 : 4);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    all->b.live.fill(3);
    all->b.s.synchronize();
    EXPECT_TRUE(holds(all->b.live.data(), 1, 3));
  });
}

TEST(Process, DestructorsSurviveAStickyError) {
  in_fresh_process([] {
    use_device();
    set_diagnostic_handler([](severity, std::string_view) {});
    const all_in_use all;
    if (sim::active()) {
      sim::set_sticky_error(0, CUDA_ERROR_ILLEGAL_ADDRESS);
    } else {
      launch_add(all.a.s, nullptr, nullptr, 1, 1);
    }
    EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
    EXPECT_THROW((void)all.a.resource.allocate(all.a.s, gib), error);
  });
}

TEST(Process, DestructorsSurviveADeviceReset) {
  for (const bool used_again : {false, true}) {
    in_fresh_process([&] {
      use_device();
      auto all = std::make_unique<all_in_use>();
      CU(cuCtxSynchronize());
      CU(cuDevicePrimaryCtxReset(0));
      std::unique_ptr<in_use<device_arena>> later;
      if (used_again) {
        use_device();
        later = std::make_unique<in_use<device_arena>>();
      }
      EXPECT_TRUE(throws_saying<error>([&] { all->a.resource.trim(); }, "was reset"));
      EXPECT_TRUE(
          throws_saying<error>([&] { (void)all->b.resource.allocate_sync(1); }, "was reset"));
      all.reset();
      if (used_again) later->s.synchronize();
    });
  }
}

}  // namespace holdfast::test
