// Files that are given in place of a trace, and what to do about each.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "trace.hpp"

namespace holdfast::trace {

/// Judges by a file's first bytes, since a pipe has no name.
inline void refuse_other_kinds(std::string_view start) {
  const auto packed = [](const std::string& tool) {
    return "compressed with " + tool + "; pipe `" + tool + " -dc FILE` in, and give - as the file";
  };
  const std::string wide = "UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`";
  const std::initializer_list<std::pair<std::string_view, std::string>> kinds = {
      {"\x1f\x8b", packed("gzip")},
      {"\xfd\x37zXZ", packed("xz")},
      {"\x28\xb5\x2f\xfd", packed("zstd")},
      {"\x04\x22\x4d\x18", packed("lz4")},
      {"BZh", packed("bzip2")},
      {"PK\x03\x04", "a zip archive or a spreadsheet; unzip it, or save it as CSV"},
      {"\xff\xfe", wide},
      {"\xfe\xff", wide},
      {"\x80", "a Python pickle; `python -m holdfast.snapshot` converts a PyTorch snapshot"}};
  for (const auto& [magic, kind] : kinds) {
    if (start.starts_with(magic)) throw parse_error(1, "this is " + kind);
  }
}

}  // namespace holdfast::trace
