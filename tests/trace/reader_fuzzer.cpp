// A libFuzzer target; docs/traces.md has the command.
#include <cstdint>
#include <stdexcept>

#include "reader_properties.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace holdfast::trace;
  try {
    const std::string problem = broken_promise(read_text({data, data + size}));
    if (!problem.empty()) throw std::logic_error(problem);
  } catch (const parse_error& e) {
    if (e.line() == 0 || e.line() > size + 2) throw;
  }
  return 0;
}
