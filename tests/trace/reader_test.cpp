#include <gtest/gtest.h>

#include <fstream>
#include <tuple>

#include "reader_properties.hpp"

namespace holdfast::trace {
namespace {

std::string fixture(const std::string& name) {
  std::ostringstream text;
  text << std::ifstream(HOLDFAST_TRACE_DATA "/" + name, std::ios::binary).rdbuf();
  return text.str();
}

std::string replace_all(std::string text, const std::string& from, const std::string& to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

std::string contents(const recording& trace) {
  std::ostringstream text;
  for (const call& c : trace.calls) {
    text << static_cast<int>(c.op) << ' ' << c.block << ' ' << c.stream << ' ' << c.bytes << '\n';
  }
  for (const block& b : trace.blocks) text << b.address << ' ' << trace.labels[b.label] << '\n';
  for (const std::uint64_t time : trace.nanoseconds) text << time << '\n';
  return text.str();
}

std::string error_of(const std::string& text) {
  try {
    read_text(text);
  } catch (const parse_error& e) {
    return e.what();
  }
  return "no error";
}

using numbers = std::vector<std::uint64_t>;
using texts = std::vector<std::string>;

// Users keep traces, so data/version_1.csv never changes.
TEST(TraceReader, ReadsVersion1) {
  const recording trace = read_text(fixture("version_1.csv"));
  EXPECT_EQ(broken_promise(trace), "");
  EXPECT_EQ(trace.source, format::holdfast);
  ASSERT_EQ(trace.calls.size(), 8U);
  ASSERT_EQ(trace.blocks.size(), 4U);
  EXPECT_EQ(trace.peak_live_bytes, 8U << 20);
  EXPECT_EQ(trace.peak_call, 2U);
  EXPECT_EQ(trace.streams, (texts{"0x5500", "thread 2", "thread 3"}));
  EXPECT_EQ(trace.labels,
            (texts{"", "weights, \"fp16\"", "two\nlines",
                   "</script><img src=x onerror=\"window.injected=1\"><!--", "Größe"}));
  const block& b = trace.blocks[1];
  EXPECT_EQ(std::tuple(b.address, b.bytes, b.alignment, b.allocated, b.freed),
            std::tuple(0x7f0000400000U, 1U << 20, 4096U, 1U, 4U));
  EXPECT_EQ(trace.blocks[0].freed, none);
  EXPECT_EQ(trace.calls[3].op, operation::fail);
  EXPECT_FALSE(trace.calls[4].captured);
  EXPECT_TRUE(trace.calls[5].captured);
  EXPECT_EQ(trace.calls[6].stream, none);
  EXPECT_EQ(trace.calls[7].op, operation::trim);
  EXPECT_EQ(trace.nanoseconds[7], 8000U);
  EXPECT_EQ(trace.reserved[6], 12U << 20);
  EXPECT_EQ(trace.notes, texts{});
}

TEST(TraceReader, ReadsThreeColumnsWithReusedIds) {
  const recording trace = read_text(fixture("three_columns.csv"));
  EXPECT_EQ(broken_promise(trace), "");
  EXPECT_EQ(trace.source, format::three_column);
  EXPECT_EQ(trace.blocks.size(), 4U);
  EXPECT_EQ(trace.peak_live_bytes, 2'003'328U);
  EXPECT_TRUE(trace.nanoseconds.empty() && trace.reserved.empty());
}

TEST(TraceReader, ReadsAnRmmLogAcrossMidnight) {
  const recording trace = read_text(fixture("rmm.csv"));
  EXPECT_EQ(broken_promise(trace), "");
  EXPECT_EQ(trace.source, format::rmm);
  EXPECT_EQ(trace.peak_live_bytes, 1'004'096U);
  EXPECT_EQ(trace.streams, (texts{"default", "0x55d0c0de"}));
  ASSERT_EQ(trace.nanoseconds, (numbers{0, 1'250'000, 1'250'000, 2'000'000, 1'001'000'000}));
  EXPECT_EQ(trace.calls[3].op, operation::fail);
  EXPECT_EQ(trace.notes, texts{"Frees left out because the trace lacks their allocation: 1, "
                               "the first on line 7."});
}

TEST(TraceReader, LineEndingsMarksAndEmptyRowsChangeNothing) {
  for (const char* name : {"version_1.csv", "three_columns.csv", "rmm.csv"}) {
    SCOPED_TRACE(name);
    const std::string text = replace_all(fixture(name), "two\nlines", "one line");
    const std::string expected = contents(read_text(text));
    for (const std::string& variant :
         {"\xEF\xBB\xBF" + text, "\n\n" + text, text.substr(0, text.size() - 1),
          replace_all(text, "\n", "\r\n"), replace_all(text, "\n", "\n\r\n \n,,\n"),
          replace_all(text, "\n", ",\n")}) {
      EXPECT_EQ(contents(read_text(variant)), expected) << variant;
    }
  }
  EXPECT_EQ(read_text(replace_all(fixture("version_1.csv"), "\n", "\r\n")).labels[2], "two\nlines");
}

TEST(TraceReader, SeparatorsTitlesAndCapitalsChangeNothing) {
  for (const char* name : {"version_1.csv", "three_columns.csv", "rmm.csv"}) {
    const std::string text = replace_all(fixture(name), "weights,", "weights");
    const std::string expected = contents(read_text(text));
    for (const char* separator : {",", ";", "\t"}) {
      for (const char* title : {"", "sep=;\n", "Run 7, on the 5\" card\n\n\"a;b\",,\n"}) {
        const std::string variant = title + replace_all(text, ",", separator);
        EXPECT_EQ(contents(read_text(variant)), expected) << variant;
      }
    }
  }
  const recording trace = read_text(
      "My log\n\"THREAD\";\"TIME\";\"ACTION\";\"POINTER\";\"SIZE\";\"STREAM\";\"a, b\"\n"
      "1;12:00:00,0;ALLOCATE;0X100;8;(NIL);\n1;12:00:00,5;ALLOCATE FAILURE;(NIL);8;0;\n");
  EXPECT_EQ(trace.nanoseconds, (numbers{0, 500'000'000}));
  EXPECT_EQ(trace.notes, texts{"Rows left out before the header: 1."});
}

TEST(TraceReader, FindsColumnsByName) {
  const recording trace = read_text("Bytes,remark,OP,id\n300,\"a, b\",alloc,9\n");
  EXPECT_EQ(trace.peak_live_bytes, 300U);
}

TEST(TraceReader, BadRowsGetTheirLine) {
  const std::string three = "op,id,bytes\r\n\r\nalloc,1,10\r\n";
  const std::string ours = fixture("version_1.csv");  // 11 lines, with a row that spans two
  const std::string rmm = "Thread,Time,Action,Pointer,Size,Stream\n";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "line 1: the file is empty"},
      {"\nop id bytes\nalloc 1 5\n", "line 2: expected a header"},
      {"title\nop,id,size\n", "line 2: the header needs exactly one column 'bytes'"},
      {"\x1f\x8b\x08", "line 1: this is compressed with gzip; pipe `gzip -dc FILE`"},
      {"\x28\xb5\x2f\xfd", "line 1: this is compressed with zstd"},
      {"\xff\xfeo", "line 1: this is UTF-16"},
      {"op;id;bytes\nalloc,1,5\n", "line 2: expected 3 fields, found 1"},
      {"holdfast-trace,2\n", "line 1: this program reads format version 1, not '2'"},
      {"holdfast-trace,1\nop,id,bytes\n", "line 2: expected the header time,"},
      {three + "alloc,2\n", "line 4: expected 3 fields, found 2"},
      {three + "alloc,2,1,024\n", "line 4: expected 3 fields, found 4"},
      {three + "grow,2,5\n", "line 4: op is 'grow'"},
      {three + "grow,2,5", "line 4: op is 'grow'"},
      {three + "alloc,1,5", "line 4: block 1 is allocated again"},
      {ours + "1,1,,0,free,0xg,8,1,,", "line 12: address is '0xg'"},
      {three + "alloc,2,-5\n", "line 4: bytes is '-5'"},
      {three + "alloc,2,1.5E+09\n", "line 4: bytes is '1.5E+09'"},
      {three + "alloc,2,\x1b[2J\n", "line 4: bytes is '?[2J'"},
      {three + "alloc,2,18446744073709551616\n", "line 4: bytes is"},
      {three + "alloc,2,18446744073709551615\n", "line 4: more than 256 TiB"},
      {three + "alloc,1,5\n", "line 4: block 1 is allocated again"},
      {three + "free,2,5\n", "line 4: block 2 is freed, but is not allocated"},
      {three + "free,1,5\n", "line 4: block 1 has 10 bytes, not 5"},
      {three + "al\"loc,2,5\n", "line 4: stray quote"},
      {three + "alloc,\"2,5\nalloc,3,5\n", "line 4: a quote is never closed"},
      {ours + "1,1,,0,alloc,0x100,8,3,,\n", "line 12: alignment is '3'"},
      {ours + "1,1,,0,alloc,0xffffffffffffff00,512,1,,\n", "line 12: the block ends beyond"},
      {rmm + "1,noon,free,0x100,8,0\n", "line 2: Time is 'noon'"},
      {rmm + "1,12:00:00.5,free,0xg,8,0\n", "line 2: Pointer is '0xg'"},
  };
  for (const auto& [text, expected] : cases) {
    EXPECT_EQ(error_of(text).substr(0, expected.size()), expected) << text;
  }
}

TEST(TraceReader, ATraceCutAtAnyByteKeepsItsWholeRows) {
  const std::string text = fixture("version_1.csv");
  const recording whole = read_text(text);
  std::size_t whole_rows = 0;
  for (std::size_t size = text.find("1000,"); size <= text.size(); ++size) {
    SCOPED_TRACE(size);
    const std::string cut = text.substr(0, size);
    if (cut.ends_with('\n') && !cut.ends_with("two\n") && !cut.ends_with("label\n")) ++whole_rows;
    const recording trace = read_text(cut);
    EXPECT_EQ(broken_promise(trace), "");
    ASSERT_GE(trace.calls.size(), whole_rows);
    for (std::size_t i = 0; i < trace.calls.size(); ++i) {
      EXPECT_EQ(trace.calls[i].bytes, whole.calls[i].bytes);
      EXPECT_EQ(trace.reserved[i], whole.reserved[i]);
    }
  }
  EXPECT_EQ(whole_rows, whole.calls.size());
  EXPECT_EQ(read_text(text + "9000,1,0x55").notes,
            texts{"The file stops inside the row on line 12, which is left out."});

  for (const char* name : {"three_columns.csv", "rmm.csv"}) {
    const std::string other = fixture(name);
    for (std::size_t size = other.find('\n'); size < other.size(); ++size) {
      EXPECT_EQ(error_of(other.substr(0, size)), "no error") << other.substr(0, size);
    }
  }
}

TEST(AddressMap, SqueezesOnlyLongGaps) {
  const std::uint64_t base = 0x7f0000000000, far = base + (1U << 30);
  const std::vector<block> blocks = {{.address = far, .bytes = 100},
                                     {.address = base + (4U << 20), .bytes = 1000},
                                     {.address = base, .bytes = 256},
                                     {.address = base + (2U << 20), .bytes = 256}};
  const address_map map = squeeze(blocks);
  EXPECT_EQ(map.offsets, (numbers{(4U << 20) + 1000, 4U << 20, 0, 2U << 20}));
  EXPECT_EQ(map.extent, (4U << 20) + 1100);
}

TEST(AddressMap, OccupancyFollowsTheLiveBlocks) {
  const recording trace =
      read_text("op,id,bytes\nalloc,0,250\nalloc,1,99\nfree,0,250\nfree,1,99\n");
  const address_map map{.offsets = {0, 300}, .extent = 399};
  EXPECT_EQ(occupancy(trace, map, 4, 4),
            "0000"
            "9950"
            "9959"
            "0009");
}

}  // namespace
}  // namespace holdfast::trace
