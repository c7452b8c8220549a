// The list of benchmarks, each named `workload/parameter/contender`.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "harness/timing.hpp"
#include "harness/trace.hpp"

namespace bench {

class suite {
 public:
  explicit suite(std::vector<trace> traces) : traces_(std::move(traces)) {}

  const std::vector<trace>& traces() const { return traces_; }

  /// If `measure` throws, that benchmark is skipped with the exception's message.
  void add(std::string workload, const std::string& contender, std::function<result()> measure);

  /// Hands everything to Google Benchmark, with the contenders of a workload next to each other
  /// so that they meet the machine in the same state.
  void register_all() const;

 private:
  struct entry {
    std::string workload;
    std::string name;
    std::function<result()> measure;
  };

  std::vector<trace> traces_;
  std::vector<entry> entries_;
};

}  // namespace bench
