#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include "helpers.hpp"

namespace holdfast::test {
namespace {

std::string take_file(const std::string& path) {
  std::ifstream file(path);
  std::filesystem::remove(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

TEST(CTrace, EachResourceGetsAFile) {
  in_fresh_process([] {
    const std::string stem = ::testing::TempDir() + "holdfast-";
    setenv("HOLDFAST_TRACE", (stem + "%p.csv").c_str(), 1);
    holdfast_deallocate(default_of(0), nullptr, allocate(default_of(0), nullptr, 777), 777);
    const auto pinned = create(HOLDFAST_PINNED);
    holdfast_deallocate(pinned.get(), nullptr, allocate(pinned.get(), nullptr, 888), 888);

    const std::string first = take_file(stem + std::to_string(getpid()) + ".csv");
    const std::string second = take_file(stem + std::to_string(getpid()) + ".2.csv");
    EXPECT_TRUE(first.starts_with("holdfast-trace,1\n"));
    for (const char* part : {",alloc,", ",free,", ",777,"}) {
      EXPECT_NE(first.find(part), std::string::npos) << first;
    }
    EXPECT_NE(second.find(",888,"), std::string::npos) << second;
  });
}

TEST(CTrace, AnUnwritableFileIsOnlyAWarning) {
  in_fresh_process([] {
    static int warnings = 0;
    holdfast_set_diagnostic_handler(
        [](int is_error, const char*, size_t) { warnings += is_error == 0 ? 1 : 0; });
    setenv("HOLDFAST_TRACE", (::testing::TempDir() + "no-such-folder/run.csv").c_str(), 1);
    EXPECT_NE(allocate(default_of(0), nullptr, 1), nullptr);
    EXPECT_EQ(warnings, 1);
  });
}

}  // namespace
}  // namespace holdfast::test
